#include "base/support/source.hpp"

#include <algorithm>
#include <utility>

#include "base/support/text.hpp"

namespace bitlathe {
namespace {

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; }

// U+3000 to U+DFFF: Chinese, Japanese and Korean, which take two columns of a terminal.
bool starts_wide_character(char byte) {
  return static_cast<unsigned char>(byte) >= 0xE3 && static_cast<unsigned char>(byte) <= 0xED;
}

std::string_view line_before(const Location& where) {
  const std::string_view before = std::string_view(where.file->text).substr(0, where.offset);
  return before.substr(before.rfind('\n') + 1);
}

}  // namespace

std::shared_ptr<const SourceFile> make_source(std::string name, std::string_view text, int first_line) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::string clean;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") clean += text[i] == '\r' ? '\n' : text[i];
  }
  return std::make_shared<const SourceFile>(SourceFile{std::move(name), clean + '\n', first_line});
}

std::string Location::position() const {
  if (!file) return "<generated>";
  const auto line = file->first_line + std::count(file->text.begin(), file->text.begin() + offset, '\n');
  return text("{}:{}:{}", file->name, line, std::ranges::count_if(line_before(*this), starts_character) + 1);
}

std::string Location::annotate(std::string_view message) const {
  if (!file) return std::string(message);
  constexpr std::size_t shown = 160;  // bytes on each side of the caret
  std::string_view before = line_before(*this);
  before.remove_prefix(before.size() - std::min(before.size(), shown));
  while (!before.empty() && !starts_character(before[0])) before.remove_prefix(1);
  std::size_t end = offset + shown;
  while (end < file->text.size() && end < offset + shown + 3 && !starts_character(file->text[end])) ++end;
  const std::string_view after = std::string_view(file->text).substr(offset, end - offset);
  std::string indent;
  for (const char byte : before) {
    if (starts_character(byte)) indent += byte == '\t' ? "\t" : starts_wide_character(byte) ? "  " : " ";
  }
  std::string line = text("{}{}", before, after.substr(0, after.find('\n')));
  std::ranges::replace(line, '\0', ' ');  // which would end the message
  return text("{}: {}\n  {}\n  {}^", position(), message, line, indent);
}

}  // namespace bitlathe
