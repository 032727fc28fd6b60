#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace bitlathe {

// The variable's value. An empty one counts as not set.
std::optional<std::string> environment(const char* name);

// The same for a variable that turns a check on. An empty one is refused, as a script's slip would turn that off.
std::optional<std::string> security_setting(const char* name);

// With the home folder for a leading "~" or "~user", which a shell leaves after "=" and in quotes.
std::string with_home(const std::string& path);

// A path that a variable holds. A relative one starts where the process was when the library was loaded.
std::filesystem::path anchored(const std::filesystem::path& path);

// True if BITLATHE_LOG is set to anything but 0.
bool logging();

// Writes a line to standard error in that case.
void log(std::string_view message);

// Writes one in any case.
void warn(std::string_view message);

// True if BITLATHE_LOG is "ir": the compiler then logs the IR after each pass.
bool logging_ir();

}  // namespace bitlathe
