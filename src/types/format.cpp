#include "types/format.hpp"

#include <vector>

#include "support/error.hpp"

namespace bitlathe {
namespace {

std::vector<Format> list_formats() {
  std::vector<Format> formats;
  for (int bits = 1; bits <= 8; ++bits) formats.push_back({text("uint{}", bits), bits, 0, 0});
  for (int bits = 2; bits <= 8; ++bits)
    formats.push_back({text("int{}", bits), bits, 1 << (bits - 1), 1 << (bits - 1)});
  return formats;
}

}  // namespace

std::span<const Format> all_formats() {
  static const std::vector<Format> formats = list_formats();
  return formats;
}

const Format& format_named(std::string_view name) {
  const std::string wanted = normalized(name);
  for (const Format& format : all_formats()) {
    if (format.name == wanted) return format;
  }
  throw value_error("there is no weight format '{}'; the formats are {}", name,
                    join(all_formats(), ", ", [](const Format& format) { return format.name; }));
}

}  // namespace bitlathe
