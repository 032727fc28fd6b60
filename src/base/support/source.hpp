#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "bitlathe/error.hpp"

namespace bitlathe {

// A kernel file, or a function cut from one at `first_line`.
struct SourceFile {
  std::string name;
  std::string text;  // line ends are "\n", and there is no byte-order mark
  int first_line = 1;
};

std::shared_ptr<const SourceFile> make_source(std::string name, std::string_view text, int first_line = 1);

struct Location {
  std::shared_ptr<const SourceFile> file;
  int offset = 0;  // bytes into the file's text

  // "file:line:column"
  [[nodiscard]] std::string position() const;
  // The position and `message`, then the line itself with a caret under the column.
  [[nodiscard]] std::string annotate(std::string_view message) const;
};

inline Error compile_error(const Location& where, std::string_view message) {
  return {ErrorKind::compile, where.annotate(message)};
}

}  // namespace bitlathe
