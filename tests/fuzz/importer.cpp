// For libFuzzer: an input is an ONNX file, which is read and turned into a graph. That may fail, but only cleanly.
#include <cstdint>
#include <cstring>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "graph/onnx/import.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) try {
  using namespace bitlathe;
  const auto open = [&](const std::string& /*location*/) {
    Array content = host_array(DType::uint8, {static_cast<std::int64_t>(size)});
    if (size > 0) std::memcpy(content.view.data, bytes, size);
    return content;
  };
  graph::onnx::check(graph::onnx::read("model.onnx", open));
  return 0;
} catch (const bitlathe::Error&) {
  return 0;
}
