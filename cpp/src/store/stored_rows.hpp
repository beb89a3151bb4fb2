// The source's answer at a new batch size, with no source: the rows of a stored reference, repeated.
//
//   notes "rows" = {axis name: {tensor: axis}}
//
// The build lists an axis there once it has shown that the source computes each row along it alone.
#pragma once

#include "store/reference_rule.hpp"
#include "store/samples.hpp"

namespace tensoracle::core {

class StoredRows {
 public:
  // From the reference that has the inputs' `extents`, or else has them but for the number of rows. Row i is
  // the stored row i + `offset`, counted round.
  static std::optional<StoredRows> find(const EngineFile& file, const tensoracle_signature& signature,
                                        const std::vector<Shape>& extents, int64_t offset);

  // In the signature's order, in host memory that this object owns.
  std::vector<tensoracle_binding> inputs() const { return repeated_.inputs(*signature_); }
  // `found` is one output of a run of those inputs. `margin` multiplies the limit.
  Verdict judge(const tensoracle_binding& found, double margin) const;

 private:
  StoredRows(Sample stored, Json axes, const tensoracle_signature& signature,
             const std::vector<Shape>& extents, int64_t offset);

  Sample stored_, repeated_;
  Json axes_;  // {tensor: axis}; empty if the stored sample serves as it is
  const tensoracle_signature* signature_;
  int64_t rows_ = 0, offset_;
};

}  // namespace tensoracle::core
