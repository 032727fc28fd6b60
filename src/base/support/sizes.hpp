#pragma once

#include <cstdint>
#include <string_view>

namespace bitlathe {

// "256MB" or "1.5 GiB", in bytes. Errors call it `name`.
std::int64_t size_named(std::string_view name, std::string_view given);

}  // namespace bitlathe
