// The plugin libraries of this process. Python and C++ share this one record.
#include <algorithm>
#include <filesystem>
#include <list>
#include <mutex>
#include <set>

#include "abi/json.hpp"
#include "abi/structs.hpp"
#include "digest/content_digest.hpp"
#include "elf/elf.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"
#include "tensoracle/c/plugin.h"

namespace tensoracle::core {
namespace {

struct Creator {
  std::string space, name, version;

  bool operator<(const Creator& other) const {
    return std::tie(space, name, version) < std::tie(other.space, other.name, other.version);
  }
};

struct Library {
  std::string path;       // as the caller named it, made absolute
  std::string real_path;  // what the loader is given, so that a link that moves cannot mislead it
  std::string digest;
  FileStamp stamp;
  std::set<Creator> creators{};
};

Blame blame_for(const std::string& path) {
  return {TENSORACLE_PLUGIN_ERROR, "the plugin library " + quote(path)};
}

File open_plugin(const std::string& path) {
  if (path_status(path).kind == PathKind::missing) {
    fail(TENSORACLE_FILE_NOT_FOUND, "there is no plugin library ", quote(path));
  }
  return File(path);
}

void check_entry_points(const File& file) {
  const Blame blame = blame_for(file.path());
  const Mapping mapping(file);
  const Elf elf({mapping.bytes(), blame});
  if (!elf.is_shared_library()) blame("not_library", "is not a shared library; link it with -shared");
  const std::string cpu = cpu_architecture();
  if ((cpu == "x86_64" && elf.machine() != 62) || (cpu == "aarch64" && elf.machine() != 183)) {
    blame("wrong_cpu", "is for another CPU than this machine's ", cpu);
  }
  const std::vector<ElfSymbol> symbols = elf.exports();
  for (const char* name : {"getCreators", "setLoggerFinder"}) {
    if (std::none_of(symbols.begin(), symbols.end(),
                     [&](const ElfSymbol& symbol) { return symbol.name == name; })) {
      blame("no_entry_point", "does not export ", name,
            ", so TensorRT cannot register it. Define it as extern \"C\" with default visibility.");
    }
  }
}

// The text between two marks. Empty if the first is absent.
std::string between(std::string_view whole, std::string_view opening, std::string_view closing) {
  const size_t start = whole.find(opening);
  if (start == std::string_view::npos) return "";
  whole.remove_prefix(start + opening.size());
  return std::string(whole.substr(0, whole.find(closing)));
}

std::set<Creator> creators_in(const tensoracle_plugin_registry& registry) {
  const char* listed = registry.list(registry.user);
  if (!listed) fail(TENSORACLE_CALLBACK_FAILED, "the plugin registry could not be listed");
  std::string_view rest = listed;
  const auto take = [&rest](char separator) {
    const std::string field(rest.substr(0, rest.find(separator)));
    rest.remove_prefix(std::min(rest.size(), field.size() + 1));
    return field;
  };
  std::set<Creator> creators;
  while (!rest.empty()) creators.insert({take('\t'), take('\t'), take('\n')});
  return creators;
}

class Libraries {
 public:
  // Checks a file, and gives its digest.
  Library examine(const std::string& path) const {
    const File file = open_plugin(path);
    Library found{absolute_path(path), std::filesystem::canonical(file.path()), "", file.stamp()};
    for (const Library& known : loaded_) {
      if (known.stamp == found.stamp) found.digest = known.digest;
    }
    const bool is_new = found.digest.empty();
    if (is_new) found.digest = content_digest(file);
    // The loader knows a library by its path or its inode, and would hand out the old code for either.
    for (const Library& known : loaded_) {
      const bool same = known.path == found.path || known.real_path == found.real_path ||
                        known.stamp.same_file(found.stamp);
      if (same && known.digest != found.digest) {
        blame_for(path)("changed",
                        "has changed since this process loaded it, and the old code is still the one that "
                        "would run. Restart the process to use the new one.");
      }
    }
    if (is_new) check_entry_points(file);
    return found;
  }

  const Library& enrol(Library wanted, const tensoracle_plugin_registry& registry) {
    const std::set<Creator> before = creators_in(registry);
    Library& library = load(std::move(wanted));
    if (!library.creators.empty() &&
        std::includes(before.begin(), before.end(), library.creators.begin(), library.creators.end())) {
      return library;
    }
    // A library may register its creators itself while it is loaded, and the registry then refuses them.
    const char* refusal = registry.load(registry.user, library.real_path.c_str());
    const std::string complaint = refusal ? refusal : "";
    const std::set<Creator> after = creators_in(registry);
    std::set<Creator> added;
    std::set_difference(after.begin(), after.end(), before.begin(), before.end(),
                        std::inserter(added, added.end()));
    if (refusal && added.empty()) explain(library, complaint);
    library.creators = std::move(added);
    return library;
  }

  std::mutex mutex;

 private:
  // TensorRT binds symbols lazily, so one that is missing would end the process. Here it is an error.
  Library& load(Library wanted) {
    for (Library& known : loaded_) {
      if (known.digest == wanted.digest) return known;
    }
    std::string problem;
    if (!open_library(wanted.real_path.c_str(), problem))
      blame_for(wanted.path)("unloadable", "cannot be loaded: ", problem);
    const bool replaced = path_status(wanted.real_path).stamp != wanted.stamp;
    if (replaced) wanted = {wanted.path, wanted.real_path, "unknown", {}};
    Library& library = loaded_.emplace_back(std::move(wanted));
    if (replaced)
      blame_for(library.path)("changed", "changed while it was being loaded. Restart the process.");
    return library;
  }

  [[noreturn]] void explain(const Library& library, const std::string& complaint) const {
    const Blame blame = blame_for(library.path);
    const std::string name = between(complaint, "as plugin creator of ", " exists already");
    if (name.empty())
      blame("refused", "was refused by TensorRT: ", complaint.empty() ? "it gave no reason" : complaint);
    std::string owners;
    for (const Library& other : loaded_) {
      const auto named = [&](const Creator& creator) { return creator.name == name; };
      if (std::any_of(other.creators.begin(), other.creators.end(), named)) {
        owners += (owners.empty() ? "" : " or ") + quote(other.path);
      }
    }
    blame("duplicate_creator", "has the creator ", quote(name), ", which is registered already by ",
          owners.empty() ? "TensorRT or by other code in this process" : owners,
          ". Use only one of them, or give one creator another name, version or namespace.");
  }

  std::list<Library> loaded_;
};

}  // namespace
}  // namespace tensoracle::core

using namespace tensoracle::core;

tensoracle_status tensoracle_plugin_check(const char* path, tensoracle_error** error) {
  return guard(error, [&] { check_entry_points(open_plugin(required(path, "path"))); });
}

tensoracle_status tensoracle_plugins_register(const char* const* paths, size_t count,
                                              const tensoracle_plugin_registry* registry,
                                              tensoracle_document** libraries, tensoracle_error** error) {
  return guard(error, [&] {
    const tensoracle_plugin_registry own = read_struct(registry, "registry");
    registry = &own;
    required(registry->list, "registry->list");
    required(registry->load, "registry->load");
    static Libraries process;
    const std::lock_guard lock(process.mutex);
    std::vector<Library> wanted;
    for (size_t index = 0; index < count; ++index) {
      wanted.push_back(process.examine(required(required(paths, "paths")[index], "a path")));
    }
    if (count && !registry->holds_plugins) {
      throw Error(TENSORACLE_BACKEND_ERROR,
                  text("the backend ", required(registry->backend, "registry->backend"),
                       " cannot hold plugin layers, so it cannot use ", quote(paths[0]),
                       ". Use the tensorrt backend, or write the operation with the network's own layers."),
                  "no_plugins");
    }
    Json listing = Json::array();
    for (const Library& file : wanted) {
      const Library& library = process.enrol(file, *registry);
      Json creators = Json::array();
      for (const Creator& creator : library.creators) {
        creators.push_back(
            {{"namespace", creator.space}, {"name", creator.name}, {"version", creator.version}});
      }
      listing.push_back(
          {{"path", library.path}, {"digest", library.digest}, {"creators", std::move(creators)}});
    }
    if (libraries) *libraries = make_document(std::move(listing));
  });
}

tensoracle_status tensoracle_plugins_diagnose(const char* messages, tensoracle_error** error) {
  return guard(error, [&] {
    const std::string_view log = required(messages, "messages");
    const std::string line = between(log, "Cannot find plugin: ", "\n");
    if (line.empty() && log.find("not found in Plugin Registry") == std::string_view::npos) return;
    const std::string which = line.empty() ? "a plugin"
                                           : text("the plugin ", quote(between(line, "", ", version: ")),
                                                  " version ", quote(between(line, ", version: ", ",")));
    throw Error(TENSORACLE_PLUGIN_ERROR,
                text("the engine uses ", which,
                     ", whose creator is not registered. Name its library in `plugins`, or pass it to "
                     "register_plugins before the engine is loaded."),
                "unregistered_creator");
  });
}
