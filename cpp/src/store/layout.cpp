#include "store/layout.hpp"

#include "digest/sha256.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"
#include "tensoracle/c/store.h"

namespace tensoracle::core {
namespace {

std::vector<std::string> split(std::string_view joined, char separator) {
  std::vector<std::string> parts(1);
  for (const char character : joined)
    character == separator ? void(parts.emplace_back()) : parts.back().push_back(character);
  return parts;
}

std::string default_folder() {
  if (const std::string named = environment("TENSORACLE_CACHE_DIR"); !named.empty()) return named;
  if (const std::string xdg = environment("XDG_CACHE_HOME"); starts_with(xdg, "/"))
    return xdg + "/tensoracle";
  // With no home at all this is a folder that cannot be written, so layers still serve and builds are not
  // saved.
  return home_folder() + "/.cache/tensoracle";
}

}  // namespace

std::vector<std::string> CacheLocation::search_order() const {
  std::vector<std::string> order = layers;
  order.push_back(folder);
  return order;
}

CacheLocation locate_cache(const Json& options) {
  const std::string named =
      options.contains("cache_dir") ? options.at("cache_dir").get<std::string>() : default_folder();
  if (named.empty()) fail(TENSORACLE_INVALID_ARGUMENT, "cache_dir is empty");
  CacheLocation location{absolute_path(named), {}};
  for (const std::string& layer :
       options.value("cache_layers", split(environment("TENSORACLE_CACHE_LAYERS"), ':'))) {
    if (!layer.empty() && absolute_path(layer) != location.folder)
      location.layers.push_back(absolute_path(layer));
  }
  return location;
}

std::string make_cache_folder(const std::string& cache, const char* part) {
  const std::string folder = text(cache, "/", part);
  make_folders(folder, true);
  return folder;
}

std::string slug_of(std::string_view name) {
  constexpr std::string_view safe = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";
  std::string slug;
  for (const char character : name.substr(0, 48)) slug += safe.find(character) == safe.npos ? '_' : character;
  return slug;
}

std::string entry_path(const std::string& cache, std::string_view name, const std::string& key) {
  return text(cache, "/engines/", slug_of(name), ".", key, ".engine");
}

std::optional<EntryFileName> parse_entry_file_name(std::string_view name) {
  const std::vector<std::string> parts = split(name, '.');
  if (parts.size() < 3 || parts[0].empty() || parts[0] != slug_of(parts[0]) ||
      parts[1].size() != kKeyDigits || !is_hex(parts[1])) {
    return {};
  }
  if (parts.size() == 3 && parts[2] == "engine") return EntryFileName{parts[0], parts[1], "", parts[2]};
  if (parts.size() == 4 && parts[2].size() == kTagDigits && is_hex(parts[2]) &&
      (parts[3] == "kernels" || parts[3] == "check" || parts[3] == "adoption")) {
    return EntryFileName{parts[0], parts[1], parts[2], parts[3]};
  }
  return {};
}

std::string tag_of(const Json& conditions) { return sha256_hex(dump_json(conditions)).substr(0, kTagDigits); }

}  // namespace tensoracle::core

using namespace tensoracle::core;

tensoracle_status tensoracle_cache_locate(const char* cache_dir, tensoracle_document** location,
                                          tensoracle_error** error) {
  return guard(error, [&] {
    required(location, "location");
    const CacheLocation found = locate_cache(cache_dir ? Json{{"cache_dir", cache_dir}} : Json::object());
    *location = make_document({{"path", found.folder}, {"layers", found.layers}});
  });
}
