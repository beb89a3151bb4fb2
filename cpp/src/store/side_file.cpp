#include "store/side_file.hpp"

#include "abi/log.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {

std::optional<EngineFile> read_side_file(const std::string& path, const char* kind, bool removable) {
  try {
    EngineFile file(File(path), kind);
    file.section("data");
    return file;
  } catch (const Error& failure) {
    if (failure.status == TENSORACLE_CORRUPT_ENGINE) {
      log_warning(failure.what(), "; going on without it");
      if (removable) guard(nullptr, [&] { remove_file(path); });
    } else if (failure.status != TENSORACLE_FILE_NOT_FOUND) {
      log_info(failure.what());
    }
    return {};
  }
}

bool write_side_file(const std::string& path, const char* kind, Json facts, std::string_view data) {
  facts["kind"] = kind;
  try {
    AtomicFile file(path);
    encode_engine_file(std::move(facts), {{"data", data}},
                       [&](std::string_view bytes) { file.write(bytes); });
    file.commit();
    return true;
  } catch (const Error& failure) {
    log_info(failure.what());
    return false;
  }
}

}  // namespace tensoracle::core
