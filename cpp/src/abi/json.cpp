#include "abi/json.hpp"

#include <vector>

struct tensoracle_document {
  tensoracle::core::Json value;
  std::string printed;
};

namespace tensoracle::core {
namespace {

// Builds the value while enforcing the limits. The library's own callback parser rescans a container for each
// member, which takes quadratic time on a header with many tensors.
class StrictBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit StrictBuilder(Json& root) : next_(&root) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t&) override { return put(value); }
  bool string(string_t& value) override { return put(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return open(Json::object()); }
  bool start_array(size_t) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    const auto [member, added] = open_.back()->get_ref<Json::object_t&>().emplace(name, nullptr);
    next_ = &member->second;
    return added || refuse(text("names ", quote(name), " twice"), "duplicate");
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    return refuse(text("is not valid JSON (at byte ", position, ")"), "malformed");
  }

  std::string problem;
  const char* kind = "";

 private:
  Json* put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return next_;
  }
  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth)
      return refuse(text("nests deeper than ", kMaxJsonDepth, " levels"), "limit");
    open_.push_back(put(std::move(container)));
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }
  bool refuse(std::string why, const char* cause) {
    problem = std::move(why);
    kind = cause;
    return false;
  }

  Json* next_;
  std::vector<Json*> open_;
};

const Json* find(const tensoracle_document* document, const char* pointer) noexcept {
  if (!document || !pointer) return nullptr;
  try {
    return &document->value.at(Json::json_pointer(pointer));
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

Json parse_json(std::string_view source, tensoracle_status status, const std::string& what) {
  // The parser takes a NUL for the end of the text, which would hide whatever follows it.
  if (const size_t nul = source.find('\0'); nul != std::string_view::npos) {
    throw Error(status, text(what, " is not valid JSON (at byte ", nul + 1, ")"), "malformed");
  }
  Json value;
  StrictBuilder builder(value);
  if (!Json::sax_parse(source.data(), source.data() + source.size(), &builder)) {
    throw Error(status, text(what, " ", builder.problem), builder.kind);
  }
  return value;
}

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

tensoracle_document* make_document(Json value) {
  std::string printed = dump_json(value);
  return new tensoracle_document{std::move(value), std::move(printed)};
}

}  // namespace tensoracle::core

using namespace tensoracle::core;

const char* tensoracle_document_json(const tensoracle_document* document) {
  return document ? document->printed.c_str() : "null";
}

const char* tensoracle_document_string(const tensoracle_document* document, const char* pointer) {
  const Json* value = find(document, pointer);
  return value && value->is_string() ? value->get_ref<const std::string&>().c_str() : nullptr;
}

int64_t tensoracle_document_integer(const tensoracle_document* document, const char* pointer,
                                    int64_t otherwise) {
  const Json* value = find(document, pointer);
  if (value && value->is_boolean()) return value->get<bool>();
  return value && value->is_number_integer() ? value->get<int64_t>() : otherwise;
}

double tensoracle_document_number(const tensoracle_document* document, const char* pointer,
                                  double otherwise) {
  const Json* value = find(document, pointer);
  return value && value->is_number() ? value->get<double>() : otherwise;
}

size_t tensoracle_document_size(const tensoracle_document* document, const char* pointer) {
  const Json* value = find(document, pointer);
  return value && value->is_structured() ? value->size() : 0;
}

void tensoracle_document_destroy(tensoracle_document* document) { delete document; }
