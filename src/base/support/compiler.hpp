#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

// A compiler that an environment variable may name, with options of its own.
struct Compiler {
  const char* variable;
  const char* usual;
  std::string_view need;    // who needs what, for the error if it cannot be started
  std::string_view advice;  // what the variable should name

  // Runs it with no shell, and returns what it printed.
  std::string run(const std::vector<std::string>& options) const;

  // What it makes of a file with this name and text. It goes through no cache.
  [[nodiscard]] std::string compile(const char* name, std::string_view source, std::vector<std::string> options) const;
};

}  // namespace bitlathe
