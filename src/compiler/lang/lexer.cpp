#include "compiler/lang/lexer.hpp"

#include <array>
#include <cctype>
#include <string_view>
#include <utility>

#include "base/support/text.hpp"
#include "compiler/lang/characters.hpp"
#include "compiler/lang/literals.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Token::Kind;

constexpr std::array<std::string_view, 20> long_symbols{"**=", "//=", ">>=", "<<=", "->", "**", "//", "<<", ">>", "<=",
                                                        ">=",  "==",  "!=",  "+=",  "-=", "*=", "/=", "%=", "&=", "|="};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

class Lexer {
 public:
  explicit Lexer(const std::shared_ptr<const SourceFile>& file) : file_(file), text_(file->text) {}

  std::vector<Token> run() {
    check_encoding();
    while (start_line()) {
      while (text_[at_] != '\n' || !brackets_.empty()) step();
      tokens_.push_back({Kind::newline, at_++});
    }
    const int last = static_cast<int>(text_.size()) - 1;
    for (std::size_t level = 1; level < indents_.size(); ++level) tokens_.push_back({Kind::dedent, last});
    tokens_.push_back({Kind::end, last});
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] Error error(int offset, std::string_view message) const {
    return compile_error({file_, offset}, message);
  }
  [[nodiscard]] bool ahead(std::string_view prefix) const { return text_.substr(at_).starts_with(prefix); }
  [[nodiscard]] int next_of(std::size_t found) const { return static_cast<int>(std::min(found, text_.size() - 1)); }

  [[nodiscard]] Character character() const { return *first_character(text_.substr(at_)); }
  [[nodiscard]] bool sees_word() const { return is_word(text_[at_]) || is_letter(character().code); }

  void check_encoding() const {
    for (int offset = 0; offset < std::ssize(text_);) {
      const std::optional<Character> next = first_character(text_.substr(offset));
      if (!next || next->code == 0) {
        throw error(offset, text("the byte 0x{:02X} is not UTF-8 text; save this file as UTF-8",
                                 static_cast<unsigned char>(text_[offset])));
      }
      offset += next->size;
    }
  }

  // Moves to the first token of the next line that has one.
  bool start_line() {
    while (at_ < std::ssize(text_)) {
      const int first = next_of(text_.find_first_not_of(" \t\f", at_));
      if (text_[first] != '\n' && text_[first] != '#') {
        indent(text_.substr(at_, first - at_), first);
        at_ = first;
        return true;
      }
      at_ = next_of(text_.find('\n', first)) + 1;
    }
    return false;
  }

  // Indents are compared as text, so the width of a tab never matters.
  void indent(std::string_view blanks, int offset) {
    if (indents_.empty()) indents_.push_back(blanks);
    if (blanks != indents_.back() && blanks.starts_with(indents_.back())) {
      indents_.push_back(blanks);
      tokens_.push_back({Kind::indent, offset});
    }
    for (; blanks != indents_.back(); indents_.pop_back()) {
      if (indents_.size() == 1)
        throw error(offset, "this line's indent matches no outer line's; are tabs and spaces mixed?");
      tokens_.push_back({Kind::dedent, offset});
    }
  }

  void step() {
    const char c = text_[at_];
    if (at_ + 1 == std::ssize(text_)) throw error(brackets_.back(), "this bracket is never closed");
    if (c == ' ' || c == '\t' || c == '\f' || c == '\n') {
      ++at_;
    } else if (ahead("\\\n")) {
      at_ = next_of(at_ + 2);
    } else if (c == '#') {
      at_ = next_of(text_.find('\n', at_));
    } else if (c == '"' || c == '\'') {
      string(Kind::string, at_);
    } else if (is_digit(c) || (c == '.' && is_digit(text_[at_ + 1]))) {
      number();
    } else if (sees_word()) {
      word();
    } else {
      symbol();
    }
  }

  void take(Kind kind, int first) { tokens_.push_back({kind, first, std::string(text_.substr(first, at_ - first))}); }

  void word() {
    const int first = at_;
    while (sees_word()) at_ += character().size;
    const bool is_prefix = text_.substr(first, at_ - first).find_first_not_of("fFrRbBuU") == std::string_view::npos;
    if (is_prefix && (text_[at_] == '"' || text_[at_] == '\'')) {
      string(Kind::prefixed_string, first);
    } else {
      take(Kind::word, first);
    }
  }

  void number() {
    const int first = at_;
    const bool hexadecimal = ahead("0x") || ahead("0X");
    for (++at_; is_word(text_[at_]) || text_[at_] == '.'; ++at_) {
      if (!hexadecimal && (ahead("e-") || ahead("e+") || ahead("E-") || ahead("E+"))) ++at_;
    }
    take(Kind::number, first);
  }

  void string(Kind kind, int first) {
    const std::string quote(ahead(std::string(3, text_[at_])) ? 3 : 1, text_[at_]);
    at_ += static_cast<int>(quote.size());
    const int begin = at_;
    for (; !ahead(quote); at_ += text_[at_] == '\\' ? 2 : 1) {
      if (at_ + 2 >= std::ssize(text_) || (text_[at_] == '\n' && quote.size() == 1)) {
        throw error(first, "this string is never closed");
      }
    }
    const auto content = unescaped(kind == Kind::string ? text_.substr(begin, at_ - begin) : "");
    if (!content) throw error(first, R"(this string has a malformed \x, \u or \U, or a \N, which kernels lack)");
    at_ += static_cast<int>(quote.size());
    tokens_.push_back({kind, first, *content});
  }

  void symbol() {
    const int first = at_;
    const char c = text_[at_];
    if (c < '!' || c > '~') throw error(at_, objection_to(character().code));
    int length = ahead("^=") ? 2 : 1;
    for (const std::string_view symbol : long_symbols) {
      if (ahead(symbol)) length = std::max(length, static_cast<int>(symbol.size()));
    }
    if (c == '(' || c == '[' || c == '{') brackets_.push_back(at_);
    if (c == ')' || c == ']' || c == '}') {
      if (brackets_.empty()) throw error(at_, "this bracket was never opened");
      brackets_.pop_back();
    }
    at_ += length;
    take(Kind::symbol, first);
  }

  std::shared_ptr<const SourceFile> file_;
  std::string_view text_;  // ends with a newline
  int at_ = 0;
  std::vector<Token> tokens_;
  std::vector<std::string_view> indents_;
  std::vector<int> brackets_;
};

}  // namespace

std::vector<Token> tokenize(const std::shared_ptr<const SourceFile>& file) { return Lexer(file).run(); }

}  // namespace bitlathe::lang
