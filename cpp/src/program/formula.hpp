// An integer formula over the sizes of a program's values, in postfix order.
//
//   formula = [term...]
//   term    = integer | [value, axis] | "+" | "-" | "*" | "//" | "%" | "cdiv" | "min" | "max"
//
// Division rounds down, as in Python, and "cdiv" rounds up.
#pragma once

#include "abi/json.hpp"
#include "tensor/shape.hpp"

namespace tensoracle::core {

inline constexpr size_t kMaxFormulaTerms = 256;

// What is wrong with a program's file, as TENSORACLE_CORRUPT_ENGINE.
template <class... Parts>
[[noreturn]] void refuse_program(const Parts&... parts) {
  throw Error(TENSORACLE_CORRUPT_ENGINE, text("the engine's program is malformed: ", parts...), "program");
}

// An integer from 0 to below `end`. `what` names it in the refusal.
size_t program_index(const Json& number, uint64_t end, const char* what);

class Formula {
 public:
  // `ranks` has the rank of each value that it may read, and -1 for the others.
  Formula(const Json& terms, const std::vector<int>& ranks);

  // `shapes` has those ranks. Nothing for an overflow, or a division by zero.
  std::optional<int64_t> evaluate(const std::vector<Shape>& shapes) const;

 private:
  enum class Kind { number, size, add, subtract, multiply, divide, remainder, divide_up, min, max };
  struct Term {
    Kind kind;
    int64_t number = 0;
    size_t value = 0, axis = 0;
  };

  static Term read_term(const Json& term, const std::vector<int>& ranks);
  static std::optional<int64_t> apply(Kind kind, int64_t left, int64_t right);

  std::vector<Term> terms_;
};

}  // namespace tensoracle::core
