#include "store/samples.hpp"

#include <cmath>

#include "abi/structs.hpp"
#include "digest/content_digest.hpp"
#include "digest/sha256.hpp"
#include "signature/declared_io.hpp"
#include "store/drawn_tensor.hpp"
#include "store/reference_rule.hpp"

namespace tensoracle::core {
namespace {

tensoracle_dtype dtype_in(const Json& fields) {
  return tensoracle_dtype_from_name(fields.at("dtype").get<std::string>().c_str());
}

// The shape of what is kept of a tensor.
Shape kept_shape(const Json& fields) {
  const Shape shape = fields.at("shape");
  if (!fields.contains("step")) return shape;
  const int64_t step = fields.at("step");
  const std::optional<uint64_t> bits = bit_count(shape, tensoracle_dtype_from_name("uint8"));
  if (!bits || *bits == 0 || step < 1) fail(TENSORACLE_CORRUPT_ENGINE, "a sample's step is malformed");
  return {(static_cast<int64_t>(*bits / 8) - 1) / step + 1};
}

// `storage` has a rule's "drawn" and "kept", which say how to store the tensors and not how to judge them.
Sample copy_sample(Json record, const Json& storage, const tensoracle_binding* tensors, size_t count) {
  Sample sample{std::move(record), {}};
  Json& described = sample.record["tensors"] = Json::object();
  const Json drawn = storage.value("drawn", Json::object());
  const Json answers = sample.record.value("/rule/outputs"_json_pointer, Json::object());
  for (size_t position = 0; position < count; ++position) {
    const tensoracle_binding tensor = read_struct(element(tensors, position, "binding"), "binding");
    const Shape shape = shape_of(tensor);
    const std::string name = required(tensor.name, "a name");
    const Shape given = drawn.contains(name) ? Shape{drawn.at(name).at("pool").get<int64_t>()} : shape;
    const std::optional<uint64_t> bits = bit_count(given, tensor.dtype);
    if (!tensoracle_dtype_name(tensor.dtype) || !bits || !tensor.on_host || (*bits && !tensor.data) ||
        described.contains(name)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "a sample must give ", quote(name),
           " once, in host memory, with a known type and shape");
    }
    Json& fields = described[name] = {{"dtype", tensoracle_dtype_name(tensor.dtype)}, {"shape", shape}};
    if (drawn.contains(name)) fields["seed"] = drawn.at(name).at("seed").get<uint64_t>();
    const bool may_thin =
        answers.contains(name) && !drawn.contains(name) && !answers.at(name).contains("row_axis");
    const int64_t step = may_thin ? thinning_step(tensor, storage.value("kept", kMostKept)) : 1;
    if (step > 1) {
      fields.update({{"step", step}, {"nonfinite", count_nonfinite(tensor)}});
      sample.contents[name] = thinned(tensor, step);
    } else {
      sample.contents[name] = std::string_view(static_cast<const char*>(tensor.data), (*bits + 7) / 8);
    }
  }
  return sample;
}

}  // namespace

std::string sample_section(size_t index, const std::string& tensor) {
  return text("sample/", index, "/", tensor);
}

Sample Sample::with_tolerances(const tensoracle_binding* tensors, size_t count, double atol, double rtol) {
  if (!(atol >= 0 && rtol >= 0 && std::isfinite(atol) && std::isfinite(rtol)))
    fail(TENSORACLE_INVALID_ARGUMENT, "the tolerances of a sample must be finite and not negative");
  return copy_sample({{"atol", atol}, {"rtol", rtol}}, Json::object(), tensors, count);
}

Sample Sample::reference(const tensoracle_binding* tensors, size_t count, Json rule) {
  validate_rule(rule);
  const Json storage = rule;
  for (const char* field : {"drawn", "kept"}) rule.erase(field);
  return copy_sample({{"atol", 0}, {"rtol", 0}, {"rule", std::move(rule)}}, storage, tensors, count);
}

Sample Sample::read(const EngineFile& file, size_t index) {
  Sample sample{file.header().at("samples").at(index), {}};
  for (const auto& item : sample.record.at("tensors").items())
    sample.contents[item.key()] = file.section(sample_section(index, item.key()));
  sample.draw_inputs();
  return sample;
}

void Sample::draw_inputs() {
  for (auto& [name, bytes] : contents) {
    Json& fields = record.at("tensors").at(name);
    if (!fields.contains("seed")) continue;
    bytes = drawn_tensor(bytes, dtype_in(fields), fields.at("shape"), fields.at("seed"));
    fields.erase("seed");
  }
}

tensoracle_binding Sample::tensor(const std::string& name) const {
  const Json& fields = record.at("tensors").at(name);
  const auto& [own_name, bytes] = *contents.find(name);
  const TensorSpec spec{name, false, dtype_in(fields), fields.at("shape")};
  const std::optional<uint64_t> bits = bit_count(kept_shape(fields), spec.dtype);
  if (!bits || (*bits + 7) / 8 != bytes.size() || spec.shape.size() > TENSORACLE_MAX_RANK)
    fail(TENSORACLE_CORRUPT_ENGINE, "the tensor ", quote(name), " of a sample is malformed");
  tensoracle_binding binding{};
  describe_binding(binding, spec, spec.shape);
  binding.name = own_name.c_str();
  binding.data = const_cast<char*>(bytes.data());
  binding.on_host = 1;
  return binding;
}

std::vector<tensoracle_binding> Sample::inputs(const tensoracle_signature& signature) const {
  std::vector<tensoracle_binding> bindings;
  for (size_t index = 0; index < signature.input_count; ++index) {
    const std::string& name = signature.tensors[index].name;
    if (record.at("tensors").at(name).contains("step"))
      fail(TENSORACLE_CORRUPT_ENGINE, "the input ", quote(name), " of a sample is not whole");
    bindings.push_back(tensor(name));
  }
  return bindings;
}

std::vector<Shape> Sample::extents(const tensoracle_signature& signature) const {
  std::vector<Shape> found;
  for (const tensoracle_binding& input : inputs(signature)) {
    const TensorSpec& spec = signature.tensors[found.size()];
    found.push_back(spec.shape_tensor ? values_of(input, spec) : shape_of(input));
  }
  return found;
}

void check_sample_fits(const Sample& sample, size_t index, const std::vector<TensorSpec>& tensors,
                       const std::vector<Profile>& profiles) {
  const auto refuse = [&](const auto&... parts) {
    fail(TENSORACLE_SIGNATURE_MISMATCH, "sample ", index, " ", parts...);
  };
  const Json& given = sample.record.at("tensors");
  for (const auto& item : given.items()) {
    const TensorSpec* tensor = find_tensor(tensors, item.key());
    if (!tensor)
      refuse("has ", quote(item.key()), ", but the network's tensors are ",
             format_names(names_of(tensors, false)));
    const Shape shape = item.value().at("shape");
    const std::string dtype = item.value().at("dtype");
    bool accepted = !tensor->input || !tensor->ranged() || tensor->shape_tensor;
    for (const Profile& profile : profiles) accepted = accepted || profile.at(tensor->name).holds(shape);
    if (!accepted || !fits(shape, tensor->shape)) {
      refuse("gives ", quote(tensor->name), " the shape ", format_shape(shape),
             ", which this engine does not have");
    }
    if (tensor->input && dtype != tensoracle_dtype_name(tensor->dtype)) {
      refuse("gives ", quote(tensor->name), " as ", dtype, ", but the network takes ",
             tensoracle_dtype_name(tensor->dtype));
    }
  }
  const std::vector<std::string> inputs = names_of(tensors, true);
  for (const std::string& input : inputs) {
    if (!given.contains(input)) refuse("lacks the input ", quote(input));
  }
  if (given.size() == inputs.size()) refuse("has no expected output");
}

void Samples::check_against(const std::vector<TensorSpec>& tensors,
                            const std::vector<Profile>& profiles) const {
  for (size_t index = 0; index < samples_.size(); ++index)
    check_sample_fits(samples_[index], index, tensors, profiles);
}

std::string Samples::digest() const {
  if (samples_.empty()) return "";
  Json header;
  std::vector<Section> sections;
  add_to(header, sections);
  std::string all = dump_json(header.at("samples"));
  for (const Section& section : sections) all += content_digest(section.bytes);
  return sha256_hex(all);
}

void Samples::add_to(Json& header, std::vector<Section>& sections) const {
  // Keys depend on this order, which is that of the sections' names as text.
  std::map<std::string, std::string_view> by_name;
  for (size_t index = 0; index < samples_.size(); ++index) {
    header["samples"].push_back(samples_[index].record);
    for (const auto& [name, bytes] : samples_[index].contents) by_name[sample_section(index, name)] = bytes;
  }
  for (const auto& [name, bytes] : by_name) sections.push_back({name, bytes});
}

}  // namespace tensoracle::core
