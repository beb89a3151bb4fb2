#include "store/related_kernels.hpp"

#include "platform/folder.hpp"
#include "store/side_file.hpp"

namespace tensoracle::core {

Json kernel_facts(const tensoracle_entry& entry, int device) {
  const Json structure = entry.file.header().at("build").value("structure", Json());
  if (!structure.is_string()) return Json::object();
  return {{"structure", side_tag(structure, device)}};
}

std::optional<EngineFile> find_related_kernels(const tensoracle_entry& entry, int device) {
  const Json wanted = kernel_facts(entry, device).value("structure", Json());
  if (wanted.is_null()) return {};
  std::string best;
  uint64_t best_size = 0;
  for (const std::string& folder : entry.cache.search_order()) {
    std::vector<std::string> names;
    guard(nullptr, [&] { names = list_folder(folder + "/engines"); });
    for (const std::string& name : names) {
      if (!ends_with(name, ".kernels")) continue;
      // One that is damaged, or has just been pruned, is passed over.
      guard(nullptr, [&] {
        const std::string path = text(folder, "/engines/", name);
        const EngineFileHead head = read_engine_head(File(path));
        if (head.header.value("structure", Json()) != wanted || head.file_size <= best_size) return;
        best = path;
        best_size = head.file_size;
      });
    }
  }
  return best.empty() ? std::nullopt : read_side_file(best, "kernels", false);
}

}  // namespace tensoracle::core
