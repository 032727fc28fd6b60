// From a checkpoint's entries to the weights and vectors that a model's steps read.
#pragma once

#include <mutex>
#include <set>

#include "checkpoints/checkpoint.hpp"
#include "checkpoints/rearranged.hpp"
#include "runtime/tiers/store.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe::llm {

// A linear layer, or a stack of them. Its outputs lie in several weights only if their formats differ, as q, k and v
// may in GGUF.
struct Linear {
  struct Part {
    Weight weight;
    std::optional<Array> bias;  // float32
  };

  std::vector<Part> parts;
};

// Of a module, and how many outputs it must have.
struct Projection {
  std::string name;  // for experts that are stored apart, a format with a place for each one's number
  std::int64_t rows = 0;
  bool needs_bias = false;  // one that is there is used anyway
  checkpoints::Order order = {};

  [[nodiscard]] bool has_experts_apart() const { return name.find("{}") != std::string::npos; }
  [[nodiscard]] std::string of_expert(std::int64_t number) const;
};

// What a Linear is made of.
struct LinearSource {
  std::vector<Projection> projections;  // whose outputs follow one another
  std::int64_t columns = 0;

  // Or they are a gate and an up projection, or one that has both. Their rows then alternate, if they fit in one
  // weight.
  bool interleaves = false;

  std::int64_t experts = 0;                // for a stack
  bool has_floats_transposed = false;      // in a stack that is a bare parameter, and no module's weight
  std::optional<std::string> format = {};  // that floats are rounded to
  Shape column_order = {};                 // if given, column i is the stored column_order[i]
};

// Threads may use one at once. With no device, its weights and arrays are only descriptions.
class TensorReader {
 public:
  TensorReader(const checkpoints::Entries& entries, const Device::Facts& facts, Device* device);

  [[nodiscard]] bool has(const std::string& module) const;
  [[nodiscard]] std::int64_t packed_size(const LinearSource& source) const;  // about

  // The columns of a module with act-order, sorted by their groups. Empty for any other.
  [[nodiscard]] Shape columns_by_group(const std::string& module) const;

  // With a store, the weights move between its tiers.
  Linear linear(const LinearSource& source, tiers::Store* store = nullptr);

  void claim(const LinearSource& source);  // counts its tensors as read, and throws if one is missing

  std::vector<float> floats(const std::string& name, const Shape& shape);
  [[nodiscard]] Array placed(std::span<const float> values, Shape shape) const;

  // Refuses the first tensor that has not been read, unless one of the patterns names it.
  void check_all_read(const std::vector<std::string>& unused, const checkpoints::Audit& audit) const;

  // Those that were handed to a store, which may give them back.
  [[nodiscard]] const std::vector<std::shared_ptr<PackedWeight>>& stored() const { return stored_; }

 private:
  struct Piece {
    WeightSource weight;
    std::vector<float> bias;  // or empty
  };

  [[nodiscard]] std::string weight_name(const std::string& module) const;
  [[nodiscard]] std::string bias_name(const std::string& module) const;
  const checkpoints::Entries::value_type& take(const std::string& name);
  Piece stored_piece(const std::string& module, const Shape& shape, bool needs_bias, const LinearSource& source);
  Piece piece_of(const Projection& projection, const LinearSource& source);
  static std::vector<Piece> joined(const std::vector<Piece>& pieces);
  static std::vector<Piece> gated(std::vector<Piece> pieces);
  Weight weight_of(const WeightSource& source, const std::string& name, tiers::Store* store);

  const checkpoints::Entries* entries_;
  const Device::Facts* facts_;
  Device* device_;
  std::mutex mutex_;
  std::set<std::string> read_;
  std::vector<std::shared_ptr<PackedWeight>> stored_;
};

}  // namespace bitlathe::llm
