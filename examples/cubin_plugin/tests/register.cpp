// The C++ twin of the script in test_registration.py.
#include <filesystem>
#include <iostream>
#include <tensoracle/plugins.hpp>

int main(int count, char** steps) {
  for (int index = 1; index < count; ++index) {
    const std::string step = steps[index];
    try {
      if (const size_t arrow = step.find('>'); arrow != std::string::npos) {
        std::filesystem::rename(step.substr(0, arrow), step.substr(arrow + 1));
      } else {
        const tensoracle::document libraries = tensoracle::register_plugins({step});
        std::cout << libraries.string("/0/creators/0/name") << '\n';
      }
    } catch (const tensoracle::error& failure) {
      std::cout << failure.what() << '\n';
    }
  }
}
