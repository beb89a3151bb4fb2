// An engine's place in the cache, and how it got there.
#pragma once

#include <filesystem>

#include "tensoracle/base.hpp"
#include "tensoracle/c/store.h"
#include "tensoracle/detail/json.hpp"

namespace tensoracle {

struct entry {
  explicit entry(const tensoracle_entry* handle)
      : facts(document::from(tensoracle_entry_describe, handle)),
        path(facts.string("/path")),
        name(facts.string("/identity/name")),
        key(facts.string("/key")),
        reason(facts.string("/reason")),
        built(facts.integer("/built") != 0) {}

  // Writes the plan, bare, for Triton or trtexec. It is read from the engine file, which is verified first.
  void save_plan(const std::filesystem::path& destination) const {
    if (path.empty())
      throw error(TENSORACLE_BAD_STATE, "engine '" + name + "' has no file to take the plan from");
    const detail::json query(detail::json::object{{"path", path}, {"will_load", false}});
    const detail::owned<tensoracle_entry, tensoracle_entry_destroy> stored(
        detail::result_of<tensoracle_entry*>(tensoracle_entry_open, query.c_str()));
    detail::call(tensoracle_entry_save_plan, stored.get(), destination.c_str());
  }

  document facts;              // see tensoracle_entry_describe
  std::filesystem::path path;  // empty if the engine could not be saved
  std::string name, key;
  std::string reason;  // "hit", or why it was built
  bool built;
};

namespace detail {
using entry_handle = owned<tensoracle_entry, tensoracle_entry_destroy>;
}  // namespace detail

}  // namespace tensoracle
