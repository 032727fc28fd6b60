// The tensors of one quantized layer, and the readers that make a weight of them. layers.cpp lists those.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/types/coded_source.hpp"
#include "checkpoints/audit.hpp"

namespace bitlathe::checkpoints {

// How many rows and columns share a scale.
struct Grid {
  static constexpr std::int64_t all = max_weight_extent;

  std::int64_t rows;
  std::int64_t columns;
  bool operator==(const Grid&) const = default;
};

// An extent of a grid as a config has it, where -1 is all.
std::int64_t grid_extent(const Settings& setting);

// Its methods throw if a tensor is missing, or is not as asked.
struct Layer {
  Entries tensors;     // by what follows the layer's name
  Settings config;     // quantization_config, if there is one
  std::string method;  // its quant_method
  Audit audit;
  bool is_one_expert = false;                            // of a stack that its description speaks of
  mutable std::set<std::string, std::less<>> used = {};  // the tensors that have been asked for

  [[nodiscard]] bool has(std::string_view name) const { return tensors.contains(name); }
  [[nodiscard]] const Array& tensor(std::string_view name) const;
  [[nodiscard]] const Array& tensor(std::string_view name, DType dtype, std::size_t rank) const;
  [[nodiscard]] const Array& shaped(std::string_view name, DType dtype, const Shape& shape) const;
  [[nodiscard]] const Array& floats(std::string_view name) const;
  [[nodiscard]] float number(std::string_view name) const;  // of a tensor with one element
  [[nodiscard]] Settings json(std::string_view name) const;

  // A setting, and what overrides it for the layers that some pattern matches. The tensors' shapes tell which holds, so
  // no pattern is ever run.
  [[nodiscard]] std::vector<Settings> values_of(std::string_view key) const;

  // The one candidate by which a weight of this shape has as many scales as the tensor, which is then reshaped to suit.
  // With no config, those that a power of two gives are candidates too.
  [[nodiscard]] Grid grid_of(std::string_view name, Array& scales, const Shape& shape,
                             std::vector<Grid> candidates) const;
};

// A g_idx, in which no group has more columns than its size.
Array checked_g_idx(const Array& g_idx, std::int64_t group_size);

Array transposed(Array matrix);
Array scalar(float value);

// Codes from a row-major array of any type, in which each row of `columns` is a bit stream that starts at a multiple
// of `row_size` bytes. They are xor-ed with `flip`.
CodeReader rows_of_fields(Array packed, std::int64_t row_size, std::int64_t columns, int bits, Code flip = 0);

// Columns of an int32 matrix, as rows.
std::vector<std::uint32_t> word_columns(const ArrayView& matrix, std::int64_t first, std::int64_t count);

WeightSource read_own(const Layer& layer);
WeightSource read_gptq(const Layer& layer);
WeightSource read_awq(const Layer& layer);
WeightSource read_packed_integers(const Layer& layer);
WeightSource read_scaled_bytes(const Layer& layer);
WeightSource read_nvfp4(const Layer& layer);
WeightSource read_mxfp4(const Layer& layer);
WeightSource read_bitsandbytes_4bit(const Layer& layer);
WeightSource read_bitsandbytes_8bit(const Layer& layer);
WeightSource read_bitnet(const Layer& layer);

}  // namespace bitlathe::checkpoints
