#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace bitlathe {

// The element types of arrays. The values are part of the C interface: add new ones at the end.
enum class DType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  e4m3,
  e8m0,
};

using Shape = std::vector<std::int64_t>;

// Someone else's array.
struct ArrayView {
  void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape = {};
  Shape strides = {};          // in elements, of any sign; empty means row-major
  std::string device = "cpu";  // where `data` points: "cpu", "cuda:N" or "hip:N"
};

// A row-major array that keeps its memory alive. Copies share that memory.
struct Array {
  ArrayView view;
  std::shared_ptr<void> memory;
};

// A CUDA stream (a CUstream or cudaStream_t). Null is the default stream; other devices ignore it.
using Stream = void*;

}  // namespace bitlathe
