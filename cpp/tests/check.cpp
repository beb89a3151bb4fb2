#include "check.hpp"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

namespace tensoracle::test {
namespace {

std::vector<std::pair<const char*, void (*)()>>& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool add(const char* name, void (*body)()) {
  tests().emplace_back(name, body);
  return true;
}

TemporaryFolder::TemporaryFolder() : path(std::filesystem::temp_directory_path() / "tensoracle-XXXXXX") {
  if (!mkdtemp(path.data())) throw std::runtime_error("cannot create " + path);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace tensoracle::test

// Runs the tests whose name contains the first argument, or all of them.
int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& [name, body] : tensoracle::test::tests()) {
    if (argc > 1 && !std::strstr(name, argv[1])) continue;
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s\n  %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
