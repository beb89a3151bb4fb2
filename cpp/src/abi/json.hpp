// JSON inside the core. Parsing and printing are compiled once, in json.cpp: call these, not Json::parse or
// dump.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "abi/error.hpp"

namespace tensoracle::core {

using Json = nlohmann::json;

inline constexpr size_t kMaxJsonDepth = 32;

// Refuses bad syntax, repeated keys and nesting past kMaxJsonDepth with `status`. `what` names the text in
// the message, such as "the header of 'a.engine'".
Json parse_json(std::string_view source, tensoracle_status status, const std::string& what);

// Canonical form: sorted keys, no white space. Bytes that are not UTF-8 (paths may have them) become U+FFFD.
std::string dump_json(const Json& value);

// Runs `read`, and reports a missing field or a wrong type in the JSON that it reads as `status`.
template <class Read>
auto read_json(tensoracle_status status, const std::string& what, Read&& read) {
  try {
    return read();
  } catch (const Json::exception& failure) {
    const std::string_view message = failure.what();
    throw Error(status, text(what, " is malformed: ", message.substr(message.find("] ") + 2)), "malformed");
  }
}

// Hands a value to a C caller.
tensoracle_document* make_document(Json value);

}  // namespace tensoracle::core
