// What consumer.c does with a bundle's path, through the C++ headers that need no TensorRT.
#include <iostream>
#include <tensoracle/bundle.hpp>
#include <tensoracle/cache.hpp>
#include <tensoracle/compare.hpp>

int main(int, char** arguments) try {
  const std::string digest = tensoracle::inspect_bundle(arguments[1]);

  const tensoracle::cache cache;
  std::cout << "listed " << cache.list().string("/entries/0/name") << '\n';
  std::cout << "removed " << cache.prune(cache.plan_max_size(0)).string("/removed/0/name") << '\n';

  const float found[] = {1, 2, 3.5f}, expected[] = {1, 2, 3};
  const tensoracle::comparison result =
      tensoracle::compare_outputs({found, TENSORACLE_FLOAT32}, {expected, TENSORACLE_FLOAT32}, {3});
  std::cout << "error " << result.max_absolute_error << " at " << result.worst.index << '\n';
  std::cout << "bundle " << digest << '\n';
} catch (const tensoracle::error& failure) {
  std::cerr << failure.status() << ": " << failure.what() << '\n';
  return 1;
}
