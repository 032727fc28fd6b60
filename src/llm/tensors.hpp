// From a checkpoint's entries to the weights and vectors that a model's steps read.
#pragma once

#include <mutex>
#include <set>

#include "checkpoints/checkpoint.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::llm {

// A linear layer. Its outputs lie in several weights only if their formats differ, as q, k and v may in GGUF.
struct Linear {
  struct Part {
    Weight weight;
    std::optional<Array> bias;  // float32
  };

  std::vector<Part> parts;
};

// Of a module, and how many outputs it must have.
struct Projection {
  std::string name;
  std::int64_t rows = 0;
  bool needs_bias = false;  // one that is there is used anyway
};

// Threads may use one at once. With no device, its weights and arrays are only descriptions.
class TensorReader {
 public:
  TensorReader(const checkpoints::Entries& entries, const Device::Facts& facts, Device* device);

  [[nodiscard]] bool has(const std::string& module) const;
  [[nodiscard]] std::int64_t packed_size(const std::string& module, int float_bits) const;  // about

  // The projections' outputs, one after another. Those that hold floats are rounded to `format`, if there is one.
  Linear joined(std::span<const Projection> projections, std::int64_t columns,
                const std::optional<std::string>& format);

  // From a gate and an up projection, or one that has both. Their rows are interleaved if they fit in one weight.
  Linear gated(std::span<const Projection> projections, std::int64_t columns, const std::optional<std::string>& format);

  std::vector<float> floats(const std::string& name, std::int64_t count);
  [[nodiscard]] Array placed(std::span<const float> values, Shape shape) const;

  // Refuses the first tensor that has not been read, unless one of the patterns names it.
  void check_all_read(const std::vector<std::string>& unused, const checkpoints::Audit& audit) const;

 private:
  struct Source {
    WeightSource weight;
    std::vector<float> bias;  // or empty
  };

  const checkpoints::Entries::value_type& take(const std::string& name);
  std::vector<Source> sources_of(std::span<const Projection> projections, std::int64_t columns,
                                 const std::optional<std::string>& format);
  [[nodiscard]] Linear::Part part_of(const Source& source) const;

  const checkpoints::Entries* entries_;
  const Device::Facts* facts_;
  Device* device_;
  std::mutex mutex_;
  std::set<std::string> read_;
};

}  // namespace bitlathe::llm
