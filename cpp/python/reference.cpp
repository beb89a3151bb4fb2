// Holds an engine to a source model that lives in Python.
#include "reference.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "host_tensors.hpp"
#include "tensoracle/c/reference.h"

namespace tensoracle::python {
namespace {

struct lent_source {
  nb::object answer, entry;
};

int ask_for_answer(void* user, const char* query, tensoracle_answer* answer) {
  const held_gil gil;
  return detail::thread_barrier::run([&] {
    const nb::object given = static_cast<lent_source*>(user)->answer(query);
    if (given.is_none()) return;
    const auto [tensors, rule] = nb::cast<std::tuple<std::vector<host_tensor>, std::string>>(given);
    const host_bindings bindings(tensors);
    detail::call(tensoracle_answer_set, answer, bindings.data(), bindings.size(), rule.c_str());
  });
}

std::string judge_outputs(const std::vector<host_tensor>& found, const std::vector<host_tensor>& expected,
                          const char* rule) {
  if (found.size() != expected.size())
    throw error(TENSORACLE_INVALID_ARGUMENT, "each output needs one answer to be judged by");
  const host_bindings candidates(found), references(expected);
  const released_gil release;
  return document::from(tensoracle_judge_outputs, candidates.data(), references.data(), found.size(), rule)
      .json();
}

void draw_tensor(nb::handle pool, tensoracle_dtype dtype, uint64_t seed,
                 nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu> tensor) {
  const byte_view values(pool);
  const released_gil release;
  detail::call(tensoracle_draw_tensor, values.data(), values.size(), dtype, seed, tensor.data(),
               tensor.size());
}

const part references([](nb::module_& m) {
  m.def("judge_outputs", &judge_outputs, "found"_a, "expected"_a, "rule"_a);
  m.def("draw_tensor", &draw_tensor, "pool"_a, "dtype"_a, "seed"_a, "tensor"_a.noconvert(),
        nb::sig("def draw_tensor(pool: object, dtype: int, seed: int, tensor: object) -> None"));
});

}  // namespace

void set_source(const held_engine& engine, const held_entry& entry, nb::handle answer) {
  tensoracle_source table{};
  table.struct_size = sizeof table;
  table.user = new lent_source{nb::borrow(answer), nb::find(entry)};
  table.answer = answer.is_none() ? nullptr : ask_for_answer;
  table.release = [](void* user) {
    const held_gil gil;
    delete static_cast<lent_source*>(user);
  };
  table.entry = entry.handle.get();
  with_backend([&] { detail::call(tensoracle_engine_set_source, engine.handle.get(), &table); });
}

void record_example(const held_engine& engine, const std::string& failure) {
  with_backend([&] { detail::call(tensoracle_engine_record_example, engine.handle.get(), failure.c_str()); });
}

}  // namespace tensoracle::python
