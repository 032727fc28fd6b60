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
Grid block_of(const Settings& setting);

// Its methods throw if a tensor is missing, or is not as asked.
struct Layer {
  Entries tensors;     // by what follows the layer's name
  Settings config;     // quantization_config, if there is one
  std::string method;  // its quant_method
  Audit audit;
  Settings metadata = {};  // of all the files
  std::string name = {};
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

// Zero points may be stored flat, as scales may. Nothing if all are 0.
std::optional<Array> zeros_like_scales(Array zeros, const Array& scales);

Array transposed(Array matrix);
Array scalar(float value);

// Codes from a row-major array of any type, in which each row of `columns` is a bit stream that starts at a multiple
// of `row_size` bytes.
CodeReader rows_of_fields(Array packed, std::int64_t row_size, std::int64_t columns, int bits);

// Columns of an int32 matrix, as rows.
std::vector<std::uint32_t> word_columns(const ArrayView& matrix, std::int64_t first, std::int64_t count);

// The same with eight rows in each column, in plain order from the lowest nibble up, or else 0 2 4 6 1 3 5 7.
void read_nibble_columns(const ArrayView& matrix, std::int64_t first_row, std::span<Code> codes, bool is_reordered);

// Floats of 4 to 8 bits in the tensor `codes`, with a power of two in weight_scale for each 32.
WeightSource read_microscaled(const Layer& layer, std::string_view codes, const std::string& element);

// A byte for each weight, with scales on one of these grids.
WeightSource read_bytes_in(const Layer& layer, const std::vector<Grid>& candidates);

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
WeightSource read_mlx(const Layer& layer);
WeightSource read_quark(const Layer& layer);
WeightSource read_torchao(const Layer& layer);

}  // namespace bitlathe::checkpoints
