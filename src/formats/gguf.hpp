#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "formats/checkpoint.hpp"

namespace bitlathe::formats {

bool is_gguf(const std::filesystem::path& path);

// The least size of a header that goes on beyond these first bytes. 0 if it ends in them, or is malformed there.
std::uint64_t gguf_header_needs(std::span<const std::byte> start);

// Adds the file's tensors, and returns its metadata, in which a list is given by its length.
Settings read_gguf(const MappedFile& file, Entries& entries);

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
};

const BlockType* block_type_named(std::string_view name);

WeightSource source_of_blocks(const BlockType& type, const Shape& shape, const Array& blocks);

}  // namespace bitlathe::formats
