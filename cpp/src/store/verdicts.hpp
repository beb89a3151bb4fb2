// What the checks of an entry have found on one kind of GPU. It is the side file "check":
//
//   header = {"passed", "engine_checksum", "gpu", "samples_passed", "example_failure",
//             "shapes": {tag: failure}, "proofs": {claim: failure}}
//   data = what is wrong, if "passed" is false
#pragma once

#include <functional>
#include <map>

#include "store/entry.hpp"

namespace tensoracle::core {

// In each text, empty means that nothing was wrong.
struct Verdicts {
  // Those of this build of the entry; none if it has not been checked there.
  static Verdicts read(const tensoracle_entry& entry, int device);
  // Applies `change` to the stored ones. Two processes that do so at once can lose a verdict, which is then
  // reached again.
  static void update(const tensoracle_entry& entry, int device, const std::function<void(Verdicts&)>& change);

  bool samples_passed = false;
  std::string sample_failure, example_failure;
  std::map<std::string, std::string> shapes;  // by shape_tag
  std::map<std::string, std::string> proofs;  // by claim: "rows", that of every input; or one of claim_of
};

// Stands for something that is proved of the engine, such as that some padding is harmless.
std::string claim_of(const char* kind, const Json& question);

// Stands for one set of input shapes, run with generic kernels or with those compiled for it.
std::string shape_tag(const std::vector<Shape>& extents, bool specialized);

}  // namespace tensoracle::core
