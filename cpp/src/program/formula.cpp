#include "program/formula.hpp"

#include <algorithm>

namespace tensoracle::core {

size_t program_index(const Json& number, uint64_t end, const char* what) {
  // Compared with 0, an unsigned number with its top bit set would count as negative.
  const bool is_whole = number.is_number_unsigned() || (number.is_number_integer() && number >= 0);
  if (!is_whole || number.get<uint64_t>() >= end)
    refuse_program(what, " is ", quote(dump_json(number)), "; it must be a whole number below ", end);
  return number.get<size_t>();
}

Formula::Term Formula::read_term(const Json& term, const std::vector<int>& ranks) {
  if (term.is_number_integer() && !(term.is_number_unsigned() && term.get<uint64_t>() > INT64_MAX))
    return {Kind::number, term.get<int64_t>()};
  if (term.is_array() && term.size() == 2) {
    const size_t value = program_index(term[0], ranks.size(), "a formula's value");
    if (ranks[value] < 0) refuse_program("a formula reads value ", value, " before it is computed");
    return {Kind::size, 0, value, program_index(term[1], static_cast<uint64_t>(ranks[value]), "an axis")};
  }
  static constexpr std::pair<const char*, Kind> operations[] = {
      {"+", Kind::add},       {"-", Kind::subtract},     {"*", Kind::multiply}, {"//", Kind::divide},
      {"%", Kind::remainder}, {"cdiv", Kind::divide_up}, {"min", Kind::min},    {"max", Kind::max}};
  for (const auto& [name, kind] : operations) {
    if (term == name) return {kind};
  }
  refuse_program("a formula has the term ", quote(dump_json(term)));
}

Formula::Formula(const Json& terms, const std::vector<int>& ranks) {
  if (!terms.is_array() || terms.size() > kMaxFormulaTerms)
    refuse_program("a formula must be a list of up to ", kMaxFormulaTerms, " terms");
  int waiting = 0;
  for (const Json& term : terms) {
    const Kind kind = terms_.emplace_back(read_term(term, ranks)).kind;
    waiting += kind == Kind::number || kind == Kind::size ? 1 : -1;
    if (waiting < 1) break;
  }
  if (waiting != 1) refuse_program("the formula ", quote(dump_json(terms)), " does not give one number");
}

std::optional<int64_t> Formula::apply(Kind kind, int64_t left, int64_t right) {
  int64_t result = 0;
  if (kind == Kind::min) return std::min(left, right);
  if (kind == Kind::max) return std::max(left, right);
  if (kind == Kind::add || kind == Kind::subtract || kind == Kind::multiply) {
    const bool overflows = kind == Kind::add        ? __builtin_add_overflow(left, right, &result)
                           : kind == Kind::subtract ? __builtin_sub_overflow(left, right, &result)
                                                    : __builtin_mul_overflow(left, right, &result);
    return overflows ? std::nullopt : std::optional(result);
  }
  if (right == 0 || (left == INT64_MIN && right == -1)) return {};
  const int64_t rest = left % right;
  const bool rounded_up = rest != 0 && (rest < 0) != (right < 0);
  if (kind == Kind::remainder) return rounded_up ? rest + right : rest;
  const int64_t floor = left / right - rounded_up;
  return kind == Kind::divide ? floor : floor + (rest != 0);
}

std::optional<int64_t> Formula::evaluate(const std::vector<Shape>& shapes) const {
  int64_t stack[kMaxFormulaTerms];
  size_t height = 0;
  for (const Term& term : terms_) {
    if (term.kind == Kind::number || term.kind == Kind::size) {
      stack[height++] = term.kind == Kind::number ? term.number : shapes[term.value][term.axis];
      continue;
    }
    --height;
    const std::optional<int64_t> result = apply(term.kind, stack[height - 1], stack[height]);
    if (!result) return {};
    stack[height - 1] = *result;
  }
  return stack[0];
}

}  // namespace tensoracle::core
