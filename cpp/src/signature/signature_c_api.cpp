#include <algorithm>

#include "abi/structs.hpp"
#include "signature/bucket_choice.hpp"
#include "signature/patterns.hpp"
#include "signature/signature.hpp"
#include "signature/true_lengths.hpp"

using namespace tensoracle::core;

tensoracle_status tensoracle_signature_create(const char* description, tensoracle_signature** signature,
                                              tensoracle_error** error) {
  return guard(error, [&] {
    required(signature, "signature");
    const std::string what = "the engine's description";
    const Json parsed = parse_json(required(description, "description"), TENSORACLE_INVALID_ARGUMENT, what);
    *signature =
        read_json(TENSORACLE_INVALID_ARGUMENT, what, [&] { return new tensoracle_signature(parsed); });
  });
}

void tensoracle_signature_destroy(tensoracle_signature* signature) { delete signature; }
size_t tensoracle_signature_count(const tensoracle_signature* signature) {
  return signature ? signature->tensors.size() : 0;
}
size_t tensoracle_signature_input_count(const tensoracle_signature* signature) {
  return signature ? signature->input_count : 0;
}

tensoracle_status tensoracle_signature_get(const tensoracle_signature* signature, size_t index,
                                           tensoracle_binding* binding, tensoracle_error** error) {
  return guard(error, [&] {
    if (index >= tensoracle_signature_count(signature))
      fail(TENSORACLE_INVALID_ARGUMENT, "there is no tensor ", index);
    tensoracle_binding own = read_struct(binding, "binding");
    describe_binding(own, signature->tensors[index], signature->tensors[index].shape);
    write_struct(binding, "binding", own);
  });
}

tensoracle_status tensoracle_signature_find(const tensoracle_signature* signature, const char* name,
                                            size_t* index, tensoracle_error** error) {
  return guard(error, [&] {
    *required(index, "index") = required(signature, "signature")->index_of(required(name, "name"));
  });
}

tensoracle_status tensoracle_signature_find_input(const tensoracle_signature* signature, const char* name,
                                                  size_t* index, tensoracle_error** error) {
  return guard(error, [&] {
    *required(index, "index") = required(signature, "signature")->input_index_of(required(name, "name"));
  });
}

int32_t tensoracle_signature_is_shape_tensor(const tensoracle_signature* signature, size_t index) {
  return index < tensoracle_signature_count(signature) && signature->tensors[index].shape_tensor;
}

int32_t tensoracle_signature_is_state(const tensoracle_signature* signature, size_t index) {
  return index < tensoracle_signature_count(signature) && signature->tensors[index].state;
}

int32_t tensoracle_signature_is_length(const tensoracle_signature* signature, size_t index) {
  return index < tensoracle_signature_count(signature) && signature->tensors[index].is_length;
}

tensoracle_status tensoracle_signature_trim(const tensoracle_signature* signature,
                                            tensoracle_binding* bindings, size_t count,
                                            tensoracle_error** error) {
  return guard(error, [&] {
    if (const size_t expected = required(signature, "signature")->tensors.size(); count != expected)
      fail(TENSORACLE_INVALID_ARGUMENT, count, " bindings were given; this engine has ", expected,
           " tensors");
    std::vector<tensoracle_binding> own = read_structs(bindings, count, "bindings");
    trim_to_lengths(*signature, own);
    for (size_t index = signature->input_count; index < count; ++index)
      write_struct(element(bindings, index, "bindings"), "bindings", own[index]);
  });
}

tensoracle_status tensoracle_signature_select(const tensoracle_signature* signature,
                                              const tensoracle_binding* inputs, size_t count,
                                              int32_t* profile, tensoracle_error** error) {
  return guard(error, [&] {
    const auto extents = required(signature, "signature")->extents_of(read_structs(inputs, count, "binding"));
    *required(profile, "profile") = signature->select_profile(extents);
  });
}

tensoracle_status tensoracle_signature_check_addresses(const tensoracle_signature* signature,
                                                       const tensoracle_binding* bindings, size_t count,
                                                       tensoracle_error** error) {
  return guard(error, [&] {
    required(signature, "signature")->addresses_of(read_structs(bindings, count, "binding"));
  });
}

tensoracle_status tensoracle_best_pattern(const char* const* patterns, size_t count, const char* name,
                                          size_t* index, tensoracle_error** error) {
  return guard(error, [&] {
    std::vector<std::string> given;
    for (size_t at = 0; at < count; ++at)
      given.emplace_back(required(required(patterns, "patterns")[at], "a pattern"));
    const std::optional<std::string> best = best_pattern(given, required(name, "name"));
    *required(index, "index") =
        static_cast<size_t>(std::find(given.begin(), given.end(), best) - given.begin());
  });
}

size_t tensoracle_choose_bucket(const int64_t* bounds, size_t profiles, const int64_t* sizes, size_t axes) {
  if (axes && (!bounds || !sizes)) return profiles;
  const auto span = [&](size_t profile, size_t axis) {
    const int64_t* const pair = bounds + 2 * (profile * axes + axis);
    return SizeSpan{pair[0], pair[1]};
  };
  return choose_bucket(profiles, axes, [&](size_t axis) { return sizes[axis]; }, span).value_or(profiles);
}

tensoracle_status tensoracle_input_names(const char* name, const char* const* outputs, size_t count,
                                         tensoracle_document** names, tensoracle_error** error) {
  return guard(error, [&] {
    required(names, "names");
    std::vector<TensorSpec> tensors(count);
    for (size_t index = 0; index < count; ++index) {
      tensors[index].name = required(required(outputs, "outputs")[index], "an output's name");
      tensors[index].input = false;
    }
    TensorSpec input;
    input.name = required(name, "name");
    input.input = true;
    const std::string in_network =
        find_tensor(tensors, input.name) ? kRenamedPrefix + input.name : input.name;
    *names = make_document({{"in_network", in_network}, {"in_model", shown_name(tensors, input)}});
  });
}
