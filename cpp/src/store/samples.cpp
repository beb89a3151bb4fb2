#include "store/samples.hpp"

#include <cmath>

#include "abi/structs.hpp"
#include "digest/content_digest.hpp"
#include "digest/sha256.hpp"
#include "signature/declared_io.hpp"
#include "store/reference_rule.hpp"

namespace tensoracle::core {

std::string sample_section(size_t index, const std::string& tensor) {
  return text("sample/", index, "/", tensor);
}

Shape stored_shape(const Json& fields) {
  const Shape shape = fields.at("shape");
  if (!fields.contains("step")) return shape;
  const int64_t step = fields.at("step");
  const std::optional<uint64_t> bits = bit_count(shape, tensoracle_dtype_from_name("uint8"));
  if (!bits || *bits == 0 || step < 1) fail(TENSORACLE_CORRUPT_ENGINE, "a sample's step is malformed");
  return {(static_cast<int64_t>(*bits / 8) - 1) / step + 1};
}

void Samples::add(const tensoracle_binding* tensors, size_t count, double atol, double rtol) {
  const size_t index = records_.size();
  if (!(atol >= 0 && rtol >= 0 && std::isfinite(atol) && std::isfinite(rtol))) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the tolerances of sample ", index, " must be finite and not negative");
  }
  append({{"atol", atol}, {"rtol", rtol}}, tensors, count);
}

void Samples::add_reference(const tensoracle_binding* tensors, size_t count, const Json& rule) {
  validate_rule(rule);
  append({{"atol", 0}, {"rtol", 0}, {"rule", rule}}, tensors, count);
}

void Samples::append(Json record, const tensoracle_binding* tensors, size_t count) {
  const size_t index = records_.size();
  record["tensors"] = Json::object();
  std::map<std::string, std::string> contents;
  for (size_t position = 0; position < count; ++position) {
    const tensoracle_binding tensor = read_struct(element(tensors, position, "binding"), "binding");
    const Shape shape = shape_of(tensor);
    const std::string name = required(tensor.name, "a name");
    const std::optional<uint64_t> bits = bit_count(shape, tensor.dtype);
    if (!tensoracle_dtype_name(tensor.dtype) || !bits || !tensor.on_host || (*bits && !tensor.data) ||
        record["tensors"].contains(name)) {
      fail(TENSORACLE_INVALID_ARGUMENT, "sample ", index, " must give ", quote(name),
           " once, in host memory, with a known type and shape");
    }
    record["tensors"][name] = {{"dtype", tensoracle_dtype_name(tensor.dtype)}, {"shape", shape}};
    const bool is_answer = record.contains("rule") && record["rule"]["outputs"].contains(name);
    if (const int64_t step = is_answer ? thinning_step(tensor) : 1; step > 1) {
      record["tensors"][name].update({{"step", step}, {"nonfinite", count_nonfinite(tensor)}});
      contents[sample_section(index, name)] = thinned(tensor, step);
      continue;
    }
    contents[sample_section(index, name)] =
        std::string_view(static_cast<const char*>(tensor.data), (*bits + 7) / 8);
  }
  records_.push_back(std::move(record));
  contents_.merge(contents);
}

void Samples::check_against(const std::vector<TensorSpec>& tensors,
                            const std::vector<Profile>& profiles) const {
  for (size_t index = 0; index < records_.size(); ++index) {
    const auto refuse = [&](const auto&... parts) {
      fail(TENSORACLE_SIGNATURE_MISMATCH, "sample ", index, " ", parts...);
    };
    const Json& given = records_[index].at("tensors");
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
}

std::string Samples::digest() const {
  if (records_.empty()) return "";
  std::string all = dump_json(records_);
  for (const auto& [name, bytes] : contents_) all += content_digest(bytes);
  return sha256_hex(all);
}

void Samples::add_to(Json& header, std::vector<Section>& sections) const {
  if (!records_.empty()) header["samples"] = records_;
  for (const auto& [name, bytes] : contents_) sections.push_back({name, bytes});
}

}  // namespace tensoracle::core
