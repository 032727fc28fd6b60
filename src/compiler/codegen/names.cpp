// NVRTC and the CUDA driver take only ASCII names.
#include <algorithm>

#include "base/support/text.hpp"
#include "compiler/codegen/codegen.hpp"

namespace bitlathe::codegen {
namespace {

bool is_ascii(unsigned char byte) { return byte < 0x80; }

}  // namespace

// The underscore is escaped too, so that no two names beyond ASCII come out alike.
std::string ascii_name(std::string_view name) {
  if (std::ranges::all_of(name, is_ascii)) return std::string(name);
  return "u" + join(name, "", [](unsigned char byte) {
           return is_ascii(byte) && byte != '_' ? std::string(1, static_cast<char>(byte)) : text("_{:02x}", byte);
         });
}

std::string symbol_of(const ir::Kernel& kernel) {
  return ascii_name(kernel.name) + (std::ranges::all_of(kernel.name, is_ascii) ? "_kernel" : "_kernel_utf8");
}

}  // namespace bitlathe::codegen
