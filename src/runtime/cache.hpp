// The disk cache of compiled kernels. It only ever saves time: whatever goes wrong with it, the binary is built anew.
// It holds code that will run, so it is used only while it is private.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace bitlathe {

// BITLATHE_CACHE_DIR, else under XDG_CACHE_HOME, else under the home folder.
std::optional<std::filesystem::path> cache_folder();

// `recipe` holds everything that affects the binary. `kind` ends the name of the entry's file.
std::string cached(std::string_view recipe, const std::function<std::string()>& build,
                   std::string_view kind = "kernel");

}  // namespace bitlathe
