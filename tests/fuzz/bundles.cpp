// For libFuzzer: an input is a bundle; or a manifest, a null byte and chunks, which get a head with the right digest.
// Reading may fail, but only cleanly.
#include <cstdint>
#include <string_view>

#include "bitlathe/error.hpp"
#include "runtime/bundle/file.hpp"

namespace bitlathe::bundle {
namespace {

// In a manifest, "@" stands for the digest of the chunks, so that changed chunks reach zstd.
std::string as_bundle(std::string_view input) {
  const std::size_t split = input.starts_with('{') ? input.find('\0') : std::string_view::npos;
  if (split == std::string_view::npos) return std::string(input);
  std::string manifest(input.substr(0, split));
  if (const std::size_t at = manifest.find('@'); at != std::string::npos)
    manifest.replace(at, 1, digest(input.substr(split + 1)));
  return with_head(manifest, input.substr(split + 1));
}

void read_bundle(std::string_view input) try {
  const File file("input", as_bundle(input));
  Draft().add(file);
} catch (const Error&) {
  return;
}

}  // namespace
}  // namespace bitlathe::bundle

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  bitlathe::bundle::read_bundle({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
