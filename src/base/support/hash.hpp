#pragma once

#include <string>
#include <string_view>

namespace bitlathe {

// 32 hexadecimal digits of XXH3. It tells contents apart; it is no defence against a forger.
std::string hash(std::string_view bytes);

}  // namespace bitlathe
