// A graph with no version has no key until its function has run. Meanwhile another thread verifies the entry
// that is likeliest to be the hit: the last to be used that has its name and weights.
#pragma once

#include <future>

#include "store/entry.hpp"

namespace tensoracle::core {

class EarlyEntry {
 public:
  void start(const CacheLocation& cache, const std::string& name, std::vector<std::string> weights);

  // Null unless the guess was `path`, and that file is sound and has not changed since.
  std::unique_ptr<tensoracle_entry> take(const std::string& path);

 private:
  struct Verified {
    FileStamp stamp;
    std::unique_ptr<tensoracle_entry> entry;
  };

  std::future<Verified> pending_;
  Verified verified_;
};

}  // namespace tensoracle::core
