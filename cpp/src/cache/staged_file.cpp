// Checking a file against its name in a cache, and adding one that passes.
#include "cache/inventory.hpp"
#include "digest/content_digest.hpp"
#include "store/engine_file.hpp"
#include "tensoracle/c/cache.h"

using namespace tensoracle::core;

struct tensoracle_staged_file {
  tensoracle_staged_file(const std::string& cache, CacheFile file)
      : named(std::move(file)), content(text(cache, "/", named.file)) {}

  const CacheFile named;
  AtomicFile content;
  Json facts;  // null until the content is verified
  bool committed = false;
};

namespace {

Json facts_of(const EngineFileHead& head) {
  Json facts = {{"header", head.header}, {"checksum", head.checksum}, {"size", head.file_size}};
  if (head.header.at("kind") == "engine") {
    const std::string name = head.header.at("identity").at("name");
    facts["file"] = entry_path("", name, head.header.at("key")).substr(1);
  }
  return facts;
}

// `name` is the one that the file has, or is to get.
Json verified_facts(const File& file, const std::string& name) {
  const std::optional<EntryFileName> parts = parse_entry_file_name(name);
  const std::string kind = parts ? parts->kind : read_engine_head(file).header.at("kind").get<std::string>();
  const Json facts = facts_of(EngineFile(file, kind.c_str()).head());
  if (parts && (facts.at("header").value("key", Json()) != parts->key ||
                (kind == "engine" && facts.at("file") != "engines/" + name))) {
    throw Error(TENSORACLE_CORRUPT_ENGINE,
                text(quote(file.path()), " belongs to another engine than its name says"), "key");
  }
  return facts;
}

const Json& verify_staged(tensoracle_staged_file& staged) {
  if (!staged.facts.is_null()) return staged.facts;
  // Messages then carry the name that the caller knows, not the temporary one.
  const File file = File(staged.content.file().path()).shown_as(name_of(staged.named.file));
  if (staged.named.kind != CacheFileKind::plugin) return staged.facts = verified_facts(file, file.path());
  if (content_digest(file) != staged.named.id) {
    throw Error(TENSORACLE_CORRUPT_ENGINE,
                text(quote(file.path()), " does not have the digest that its name says"), "checksum");
  }
  return staged.facts = {{"size", file.stamp().size}};
}

tensoracle_staged_file& uncommitted(tensoracle_staged_file* staged) {
  if (required(staged, "staged")->committed) fail(TENSORACLE_BAD_STATE, "the file is already committed");
  return *staged;
}

}  // namespace

tensoracle_status tensoracle_cache_inspect(const char* path, int32_t verify, tensoracle_document** facts,
                                           tensoracle_error** error) {
  return guard(error, [&] {
    required(facts, "facts");
    const File file(required(path, "path"));
    *facts = make_document(verify ? verified_facts(file, name_of(path)) : facts_of(read_engine_head(file)));
  });
}

tensoracle_status tensoracle_staged_file_create(const char* cache_dir, const char* file,
                                                tensoracle_staged_file** staged, tensoracle_error** error) {
  return guard(error, [&] {
    required(staged, "staged");
    CacheFile named = classify_cache_file(required(file, "file"));
    if (named.kind != CacheFileKind::entry && named.kind != CacheFileKind::side_file &&
        named.kind != CacheFileKind::plugin) {
      fail(TENSORACLE_INVALID_ARGUMENT, quote(file),
           " does not name an engine, a side file or a plugin library");
    }
    const std::string cache =
        locate_cache(cache_dir ? Json{{"cache_dir", cache_dir}} : Json::object()).folder;
    make_cache_folder(cache, parent_of(named.file).c_str());
    *staged = new tensoracle_staged_file(cache, std::move(named));
  });
}

void tensoracle_staged_file_destroy(tensoracle_staged_file* staged) { delete staged; }

tensoracle_status tensoracle_staged_file_write(tensoracle_staged_file* staged, const void* data, size_t size,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    uncommitted(staged).facts = nullptr;
    if (size != 0) staged->content.write({static_cast<const char*>(required(data, "data")), size});
  });
}

tensoracle_status tensoracle_staged_file_verify(tensoracle_staged_file* staged, tensoracle_document** facts,
                                                tensoracle_error** error) {
  return guard(error, [&] {
    required(facts, "facts");
    *facts = make_document(verify_staged(*required(staged, "staged")));
  });
}

tensoracle_status tensoracle_staged_file_commit(tensoracle_staged_file* staged, tensoracle_error** error) {
  return guard(error, [&] {
    verify_staged(uncommitted(staged));
    // However long ago it was written, it is new to the cache: a prune spares a new plugin library.
    staged->content.file().touch();
    staged->content.commit();
    staged->committed = true;
  });
}
