// For libFuzzer: an input is a file, or a config.json, a null byte and the file. Reading may fail, but only cleanly.
#include <cstdint>
#include <fstream>
#include <string_view>

#include "base/support/files.hpp"
#include "base/types/array_view.hpp"
#include "bitlathe/error.hpp"
#include "checkpoints/model.hpp"

namespace bitlathe::checkpoints {
namespace {

void read_all(const Entries& entries) {
  for (const auto& [name, entry] : entries) {
    if (!entry.open) {
      dense_copy(open_array(entry).view);
      continue;
    }
    const WeightSource source = open_weight(name, entry);
    std::vector<float> values(source.scheme.columns);
    for (std::int64_t first = 0; first * source.scheme.columns < element_count(source.shape); first += source.rows())
      decode_row(source.scheme, source.slab(first, source.rows()), source.rows() - 1, values);
  }
}

void read_input(std::string_view input) {
  static const TemporaryFolder folder;
  const std::size_t split = input.starts_with('{') ? input.find('\0') : std::string_view::npos;
  std::ofstream(folder.path() / "config.json") << (split != std::string_view::npos ? input.substr(0, split) : "{}");
  std::ofstream(folder.path() / "model.safetensors") << input.substr(split + 1);
  try {
    Checkpoint checkpoint = open_checkpoint(folder.path());
    read_all(checkpoint.entries);
    as_model(checkpoint, {});
    read_all(checkpoint.entries);
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace bitlathe::checkpoints

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  bitlathe::checkpoints::read_input({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
