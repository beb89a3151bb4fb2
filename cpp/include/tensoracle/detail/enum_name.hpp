// The name of a member of one of TensorRT's enums, as its Python bindings spell it. GCC and Clang put it into
// the name of a function template's instance, so no table has to be kept up with TensorRT's releases.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace tensoracle::detail {

template <auto Member>
constexpr const char* instance_name() {
  return __PRETTY_FUNCTION__;  // "... Member = nvinfer1::UnaryOperation::kEXP]"
}

template <class Enum, int... Numbers>
std::string enum_name(Enum value, std::integer_sequence<int, Numbers...>) {
  static constexpr const char* instances[] = {instance_name<static_cast<Enum>(Numbers)>()...};
  const auto number = static_cast<size_t>(value);
  std::string_view spelled = number < sizeof...(Numbers) ? instances[number] : "";
  spelled = spelled.substr(0, spelled.rfind(']'));
  const size_t member = spelled.rfind("::k");
  if (member == spelled.npos) return std::to_string(static_cast<int>(value));
  const size_t type = spelled.rfind("::", member - 1) + 2;
  return std::string(spelled.substr(type, member - type)) + '.' + std::string(spelled.substr(member + 3));
}

// "UnaryOperation.EXP". A value that the headers do not name, among the first `Count`, is its number.
template <int Count = 32, class Enum>
std::string enum_name(Enum value) {
  return enum_name(value, std::make_integer_sequence<int, Count>());
}

}  // namespace tensoracle::detail
