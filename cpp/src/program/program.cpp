#include "program/program.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "program/memory_plan.hpp"

namespace tensoracle::core {
namespace {

const Json::array_t& list_of(const Json& owner, const char* field, size_t most) {
  const auto& items = owner.at(field).get_ref<const Json::array_t&>();
  if (items.size() > most) refuse_program("it has ", items.size(), " ", field, "; the limit is ", most);
  return items;
}

class ProgramReader {
 public:
  explicit ProgramReader(const SectionReader& section) : section_(section) {}

  Program read() {
    const std::string_view source = required_section("program");
    if (source.size() > kMaxProgramText) refuse_program("it is longer than ", kMaxProgramText, " bytes");
    const Json root = parse_json(source, TENSORACLE_CORRUPT_ENGINE, "the engine's program");
    read_tensors(root);
    for (const Json& value : list_of(root, "values", kMaxProgramValues)) read_value(value);
    lifetimes_.resize(program_.values.size());
    for (const Json& folder : list_of(root, "bundles", kMaxProgramBundles)) read_bundle_in(folder);
    for (const Json& step : list_of(root, "steps", kMaxProgramSteps)) {
      if (step.contains("plan")) {
        program_.steps.emplace_back(read_plan(step));
      } else {
        program_.steps.emplace_back(read_launch(step));
      }
    }
    for (size_t value = 0; value < ranks_.size(); ++value) {
      if (ranks_[value] < 0) refuse_program("no step writes value ", value);
    }
    place_values();
    return std::move(program_);
  }

 private:
  std::string_view required_section(const std::string& name) const {
    const std::optional<std::string_view> found = section_(name);
    if (!found) refuse_program("there is no section ", quote(name));
    return *found;
  }

  void add_value(ProgramValue value, bool known) {
    if (tensoracle_dtype_bits(value.dtype) == 0)
      refuse_program("value ", ranks_.size(), " has no known type");
    ranks_.push_back(known ? value.rank : -1);
    program_.values.push_back(std::move(value));
  }

  void read_tensors(const Json& root) {
    program_.description = {{"tensors", list_of(root, "tensors", kMaxProgramValues)},
                            {"profiles", root.at("profiles")}};
    program_.tensors = tensoracle_signature(program_.description).tensors;
    std::set<std::string> names;
    for (const TensorSpec& tensor : program_.tensors) {
      if (!names.insert(tensor.name).second) refuse_program("two tensors are named ", quote(tensor.name));
      add_value({ProgramValue::Place::caller, tensor.dtype, static_cast<int>(tensor.shape.size())},
                tensor.input);
    }
  }

  void read_value(const Json& given) {
    const tensoracle_dtype dtype = tensoracle_dtype_from_name(given.at("dtype").get<std::string>().c_str());
    if (!given.contains("constant")) {
      const auto rank = static_cast<int>(program_index(given.at("rank"), TENSORACLE_MAX_RANK + 1, "a rank"));
      const uint64_t bytes = program_index(given.at("bytes"), kMaxValueBytes, "a value's size");
      return add_value({ProgramValue::Place::activations, dtype, rank, bytes}, false);
    }
    Shape shape;
    for (const Json& size : list_of(given, "shape", TENSORACLE_MAX_RANK))
      shape.push_back(static_cast<int64_t>(program_index(size, kMaxValueBytes, "a constant's size")));
    const std::string_view content = required_section(given.at("constant"));
    if (bit_count(shape, dtype) != 8 * uint64_t{content.size()})
      refuse_program("a constant of shape ", format_shape(shape), " has ", content.size(), " bytes");
    const auto rank = static_cast<int>(shape.size());
    add_value({ProgramValue::Place::constant, dtype, rank, content.size(), 0, shape, content}, true);
  }

  void read_bundle_in(const std::string& folder) {
    const auto read = [&](const std::string& name, uint64_t limit) -> std::optional<std::string> {
      const std::optional<std::string_view> found = section_(folder + "/" + name);
      return found ? std::optional<std::string>(found->substr(0, limit + 1)) : std::nullopt;
    };
    program_.bundles.push_back(std::make_shared<Bundle>(read_bundle(read, "the engine's " + folder)));
  }

  size_t used(const Json& number) {
    const size_t value = program_index(number, ranks_.size(), "a value");
    if (ranks_[value] < 0)
      refuse_program("step ", program_.steps.size(), " reads value ", value, " too early");
    lifetimes_[value].last = program_.steps.size();
    return value;
  }

  size_t written(const Json& number) {
    const size_t value = program_index(number, ranks_.size(), "a value");
    if (ranks_[value] >= 0) refuse_program("step ", program_.steps.size(), " writes over value ", value);
    ranks_[value] = program_.values[value].rank;
    lifetimes_[value].first = lifetimes_[value].last = program_.steps.size();
    return value;
  }

  // A kernel would be given the address of its copy on the host.
  size_t used_on_device(const Json& number) {
    const size_t value = used(number);
    if (value < program_.tensors.size() && program_.tensors[value].shape_tensor)
      refuse_program("a kernel reads the shape tensor ", quote(program_.tensors[value].name));
    return value;
  }

  PlanStep read_plan(const Json& given) {
    PlanStep step{required_section(given.at("plan")), {}, {}};
    for (const auto& [name, number] : given.at("inputs").get_ref<const Json::object_t&>())
      step.inputs[name] = used(number);
    for (const auto& [name, number] : given.at("outputs").get_ref<const Json::object_t&>())
      step.outputs[name] = written(number);
    return step;
  }

  // `known` has the ranks from before the step.
  LaunchStep::Output read_output(const Json& given, const std::vector<int>& known) {
    LaunchStep::Output output{written(given.at("value")), {}};
    const ProgramValue& value = program_.values[output.value];
    for (const Json& size : list_of(given, "shape", TENSORACLE_MAX_RANK))
      output.shape.emplace_back(size, known);
    if (static_cast<int>(output.shape.size()) != value.rank)
      refuse_program("value ", output.value, " is given a shape of another rank");
    output.zeros = given.contains("initial") && given.at("initial") == "zeros";
    if (!given.contains("initial") || output.zeros) return output;
    output.copy_of = used_on_device(given.at("initial"));
    if (known[*output.copy_of] < 0 || program_.values[*output.copy_of].dtype != value.dtype)
      refuse_program("value ", output.value, " cannot start as a copy of value ", *output.copy_of);
    return output;
  }

  LaunchStep::Argument read_argument(const Json& given, const Parameter& parameter) {
    if (parameter.pointer) {
      const size_t value = used_on_device(given.at("value"));
      if (parameter.dtype && parameter.dtype != program_.values[value].dtype)
        refuse_program("value ", value, " is no ", parameter.type, ", as ", quote(parameter.name), " needs");
      return value;
    }
    if (!parameter.is_real() || given.contains("integer")) return Formula(given.at("integer"), ranks_);
    const uint64_t bits = program_index(given.at("real"), UINT64_MAX, "a number's bits");
    double real = 0;
    std::memcpy(&real, &bits, sizeof real);
    return real;
  }

  const Signature& signature_of(const LaunchStep& step) const {
    for (const Cubin& cubin : program_.bundles[step.bundle]->cubins) {
      if (cubin.kernel == step.kernel) return cubin.signature;
    }
    refuse_program("its bundle has no kernel ", quote(step.kernel));
  }

  LaunchStep read_launch(const Json& given) {
    LaunchStep step;
    step.name = given.at("name");
    step.kernel = given.at("kernel");
    step.bundle = program_index(given.at("bundle"), program_.bundles.size(), "a bundle");
    for (const Json& number : list_of(given, "inputs", kMaxParameters))
      step.inputs.push_back(used_on_device(number));
    const std::vector<int> known = ranks_;
    for (const Json& one : list_of(given, "requires", kMaxParameters * TENSORACLE_MAX_RANK)) {
      const Json& sides = one.at("equal");
      step.requirements.push_back({{sides.at(0), known}, {sides.at(1), known}, one.at("axis")});
    }
    for (const Json& output : list_of(given, "outputs", kMaxParameters))
      step.outputs.push_back(read_output(output, known));

    const Signature& signature = signature_of(step);
    const Json::array_t& arguments = list_of(given, "arguments", kMaxParameters);
    if (arguments.size() != signature.size())
      refuse_program("kernel ", quote(step.kernel), " is given ", arguments.size(), " arguments");
    for (size_t index = 0; index < arguments.size(); ++index)
      step.arguments.push_back(read_argument(arguments[index], signature[index]));
    for (const char* field : {"grid", "block"}) {
      if (list_of(given, field, 3).size() != 3) refuse_program("a ", field, " must have three sizes");
      for (const Json& size : given.at(field)) step.extents.emplace_back(size, ranks_);
    }
    step.extents.emplace_back(given.at("shared_memory"), ranks_);
    return step;
  }

  void place_values() {
    std::vector<Lifetime> blocks;
    for (size_t number = 0; number < program_.values.size(); ++number) {
      ProgramValue& value = program_.values[number];
      if (value.place == ProgramValue::Place::constant) {
        value.offset = program_.constant_bytes;
        program_.constant_bytes += aligned_block(value.bytes);
      } else if (value.place == ProgramValue::Place::activations) {
        blocks.push_back({lifetimes_[number].first, lifetimes_[number].last, value.bytes});
      }
    }
    const MemoryPlan plan = plan_memory(blocks);
    program_.activation_bytes = plan.size;
    auto offset = plan.offsets.begin();
    for (ProgramValue& value : program_.values) {
      if (value.place == ProgramValue::Place::activations) value.offset = *offset++;
    }
  }

  const SectionReader& section_;
  Program program_;
  std::vector<int> ranks_;  // -1 for a value that is not written yet
  std::vector<Lifetime> lifetimes_;
};

}  // namespace

Program read_program(const SectionReader& section) {
  try {
    return read_json(TENSORACLE_CORRUPT_ENGINE, "the engine's program",
                     [&] { return ProgramReader(section).read(); });
  } catch (const Error& failure) {
    // The rules for tensors and for bundles have statuses of their own.
    if (failure.status == TENSORACLE_CORRUPT_ENGINE) throw;
    refuse_program(failure.what());
  }
}

void check_program_fits(const Program& program, const std::string& engine_name, int compute_capability) {
  for (const auto& step : program.steps) {
    const auto* const launch = std::get_if<LaunchStep>(&step);
    if (!launch) continue;
    std::set<std::string> present;
    bool fits = false;
    for (const Cubin& cubin : program.bundles[launch->bundle]->cubins) {
      if (cubin.kernel != launch->kernel) continue;
      present.insert(cubin.architecture);
      for (const Architecture& one : cubin.architectures) fits = fits || one.fit(compute_capability) > 0;
    }
    if (fits) continue;
    throw Error(TENSORACLE_INCOMPATIBLE_ENGINE,
                text("engine ", quote(engine_name), " cannot be loaded here: its kernel ",
                     quote(launch->kernel), " has code for ", format_names({present.begin(), present.end()}),
                     ", and this GPU is sm", compute_capability, ". Build the bundle with the target sm",
                     compute_capability, ", or with PTX, and then the engine."),
                "no_image");
  }
}

}  // namespace tensoracle::core
