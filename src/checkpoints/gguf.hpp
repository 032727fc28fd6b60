#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "checkpoints/entry.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {

// For Audit::check_keys: those that tell of a file's origin and its tokenizer, or give advice on sampling.
inline constexpr std::string_view descriptive_gguf_keys =
    "general.quantization_version=1|2 general.* tokenizer.* split.* quantize.* imatrix.* training.* mradermacher.*";

bool is_gguf(const InputFile& file);

// A file's first bytes, at least as far as its header goes or is well formed.
std::string gguf_header(const ReadAt& read, std::int64_t size);

// Adds the file's tensors, and returns its metadata, in which any list but a short one of numbers is given by its
// length.
Settings read_gguf(const std::shared_ptr<FileImage>& image, Entries& entries);

// NAME.scale multiplies an NVFP4 weight NAME, and so becomes a part of it; unless its name ends with `except`.
void apply_global_scales(Entries& entries, std::optional<std::string_view> except);

// The metadata as JSON, with the tokenizer's lists in full. The tensors may be of any type.
std::string gguf_vocabulary(const InputFile& file);

// Each key of the metadata, with the bytes that the file has for it and its value.
std::vector<std::pair<std::string, std::string>> gguf_records(const InputFile& file);

// One of ggml's quantized types. A row is a run of its blocks.
struct BlockType {
  struct Parts;

  std::string_view name;
  std::int64_t weights;  // in a block
  std::int64_t size;     // of a block, in bytes
  std::string_view format;
  std::int64_t group_size;
  DType scales;
  std::optional<DType> offsets;
  void (*unpack)(const std::uint8_t* block, Parts parts);
  SubScales sub_scales = {};
  std::string_view grid = {};  // which then has the format
};

// Each is null if there is none.
const BlockType* block_type_named(std::string_view name);
const BlockType* block_type_of(const Scheme& scheme);

Scheme scheme_of(const BlockType& type, const Shape& shape);
std::uint32_t ggml_type_number(std::string_view name);  // of a block type or a dtype

WeightSource source_of_blocks(const BlockType& type, const Shape& shape, const Array& blocks);

}  // namespace bitlathe::checkpoints
