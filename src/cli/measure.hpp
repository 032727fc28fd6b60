#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/matmul.hpp"
#include "ops/matmul/gpu_plan.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::cli {

// Copies of one random weight that together far exceed the device's last cache, so each is cold when its turn comes.
class ColdWeights {
 public:
  ColdWeights(Device& device, const Shape& shape, const std::string& format, std::optional<std::int64_t> group_size);

  struct Times {
    double matmul;  // median seconds for one weight
    double read;    // likewise, for the fastest kernel that only reads its bytes
  };

  // Throws if the matmul's result is wrong.
  [[nodiscard]] Times measure(std::int64_t tokens, DType dtype, std::optional<Activations> activations) const;
  // The median seconds of each plan, whose results are checked too.
  [[nodiscard]] std::vector<double> compare(std::span<const GpuPlan> plans, std::int64_t tokens, DType dtype) const;

  [[nodiscard]] const PackedWeight& first() const { return copies_[0].packed(); }
  [[nodiscard]] std::int64_t size() const { return copies_[0].nbytes(); }

 private:
  void check(const ArrayView& x, const ArrayView& y) const;

  Device* device_;
  std::vector<Weight> copies_;
};

}  // namespace bitlathe::cli
