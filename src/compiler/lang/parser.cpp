#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

#include "base/support/text.hpp"
#include "compiler/lang/lexer.hpp"
#include "compiler/lang/literals.hpp"
#include "compiler/lang/syntax.hpp"

namespace bitlathe::lang {
namespace {

using Kind = Node::Kind;

enum Level : std::uint8_t {
  none,
  either,
  both,
  negation,
  comparison,
  bit_or,
  bit_xor,
  bit_and,
  shift,
  sum,
  product,
  sign,
  power
};

constexpr std::array<std::pair<std::string_view, Level>, 23> operators{{
    {"or", either},      {"and", both},     {"==", comparison}, {"!=", comparison}, {"<", comparison},
    {"<=", comparison},  {">", comparison}, {">=", comparison}, {"is", comparison}, {"in", comparison},
    {"not", comparison}, {"|", bit_or},     {"^", bit_xor},     {"&", bit_and},     {"<<", shift},
    {">>", shift},       {"+", sum},        {"-", sum},         {"*", product},     {"/", product},
    {"//", product},     {"%", product},    {"**", power},
}};

constexpr std::array<std::string_view, 11> foreign_words{"async",  "await",    "del",   "except", "finally", "global",
                                                         "lambda", "nonlocal", "raise", "try",    "yield"};
constexpr std::array<std::string_view, 24> reserved_words{
    "and",    "as", "assert", "break", "class", "continue", "def",    "elif",  "else", "for",  "from", "if",
    "import", "in", "is",     "not",   "or",    "pass",     "return", "while", "with", "None", "True", "False"};

bool calls(const Node& node) { return node.kind == Kind::call || std::ranges::any_of(node.children, calls); }

int size_of(const Node& node) {
  int size = 1;
  for (const Node& child : node.children) size += size_of(child);
  return size;
}

bool is_constant_word(std::string_view word) { return word == "None" || word == "True" || word == "False"; }

class Parser {
 public:
  explicit Parser(const std::shared_ptr<const SourceFile>& file) : file_(file), tokens_(tokenize(file)) {}

  Node file() { return statements_until(Token::Kind::end); }

 private:
  // Counts the parser's own recursion.
  class Nested {
   public:
    explicit Nested(Parser& parser) : depth_(&parser.depth_) { parser.check_nesting(++*depth_, parser.peek().offset); }
    ~Nested() { --*depth_; }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;

   private:
    int* depth_;
  };

  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  [[nodiscard]] Error error(std::string_view message) const { return compile_error({file_, peek().offset}, message); }

  [[nodiscard]] Error error(const Node& node, std::string_view message) const {
    return compile_error({file_, node.offset}, message);
  }

  [[nodiscard]] Error expected(std::string_view what) const {
    const Token& token = peek();
    if (token.kind == Token::Kind::indent) return error("this line is indented more than its place allows");
    if (token.kind == Token::Kind::prefixed_string) return error("kernels have plain strings only, with no prefix");
    if (token.kind == Token::Kind::word && std::ranges::count(foreign_words, token.text) > 0) {
      return error(text("'{}' is Python that kernels do not have", token.text));
    }
    if (token.kind < Token::Kind::newline && token.text == "@") return error("kernels have no '@'; use T.gemm");
    if (token.kind >= Token::Kind::newline) return error(text("expected {} before the end of the line", what));
    return error(text("expected {}, not '{}'", what, token.text));
  }

  void check_nesting(int depth, int offset) const {
    if (depth > max_nesting)
      throw compile_error({file_, offset}, text("this is nested more than {} deep", max_nesting));
  }

  [[nodiscard]] bool sees(std::string_view word, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::word || token.kind == Token::Kind::symbol) && token.text == word;
  }

  bool advance_if(bool matches) {
    at_ += matches ? 1 : 0;
    return matches;
  }
  bool accept(std::string_view word) { return advance_if(sees(word)); }
  bool accept(Token::Kind kind) { return advance_if(peek().kind == kind); }

  void expect(std::string_view word) {
    if (!accept(word)) throw expected(text("'{}'", word));
  }

  void add(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    check_nesting(parent.height, parent.offset);
    parent.children.push_back(std::move(child));
  }

  // Braces evaluate in order, so the children may be calls that consume tokens.
  template <std::size_t count>
  Node make(Kind kind, int offset, std::string word, Node (&&children)[count]) const {  // NOLINT(*-avoid-c-arrays)
    Node node{kind, offset, std::move(word)};
    for (Node& child : children) add(node, std::move(child));
    return node;
  }

  Node name() {
    const Token& token = peek();
    const bool taken =
        std::ranges::count(reserved_words, token.text) + std::ranges::count(foreign_words, token.text) > 0;
    if (taken || !accept(Token::Kind::word)) throw expected("a name or a value");
    return {Kind::name, token.offset, token.text};
  }

  void check_target(const Node& node, bool may_unpack = true) const {
    if (node.kind == Kind::tuple && may_unpack) {
      for (const Node& item : node.children) check_target(item);
    } else if (node.kind == Kind::name ? is_constant_word(node.text)
                                       : node.kind != Kind::attribute && node.kind != Kind::subscript) {
      throw error(node, "only a name, an attribute or one element of a tensor can be assigned to");
    }
  }

  Node target() {
    Node node = postfix();
    check_target(node);
    return node;
  }

  // Items between commas, up to and including `closer`.
  void list(Node& parent, std::string_view closer, Node (Parser::*item)()) {
    while (!sees(closer)) {
      add(parent, (this->*item)());
      if (!accept(",")) break;
    }
    expect(closer);
  }

  // One item, or a tuple without brackets.
  Node items(Node (Parser::*item)()) {
    Node first = (this->*item)();
    if (!sees(",")) return first;
    const int offset = first.offset;
    Node tuple = make(Kind::tuple, offset, "", {std::move(first)});
    while (accept(",") && peek().kind != Token::Kind::newline && !sees("]") && !sees(")") && !sees("=") &&
           !sees("in")) {
      add(tuple, (this->*item)());
    }
    return tuple;
  }

  Node comprehension(Node item) {
    const int offset = item.offset;
    Node node = make(Kind::comprehension, offset, "", {std::move(item)});
    for (int clauses = 0; accept("for"); check_nesting(++clauses, offset)) {
      Node names = items(&Parser::target);
      expect("in");
      add(node, make(Kind::clause, offset, "",
                     {std::move(names), operation(either), accept("if") ? operation(either) : Node{}}));
    }
    return node;
  }

  Node bracketed(std::string_view closer, int offset) {
    Node tuple{Kind::tuple, offset};
    if (accept(closer)) return tuple;
    Node first = expression();
    if (sees("for") || (closer == ")" && sees(")"))) {
      if (sees("for")) first = comprehension(std::move(first));
      expect(closer);
      return first;
    }
    add(tuple, std::move(first));
    if (!sees(closer) && !accept(",")) throw expected(text("'{}'", closer));
    list(tuple, closer, &Parser::expression);
    return tuple;
  }

  Node atom() {
    const Token& token = peek();
    if (accept("(")) return bracketed(")", token.offset);
    if (accept("[")) return bracketed("]", token.offset);
    if (token.kind == Token::Kind::number && !is_number(token.text))
      throw error(text("'{}' is not a number; write one like 12, 0x1F, 0o17 or 1.5e-3", token.text));
    if (accept(Token::Kind::number)) return {Kind::number, token.offset, token.text};
    if (is_constant_word(token.text) && accept(Token::Kind::word)) return {Kind::name, token.offset, token.text};
    if (token.kind != Token::Kind::string) return name();
    Node string{Kind::string, token.offset};
    for (; peek().kind == Token::Kind::string; ++at_) string.text += peek().text;
    return string;
  }

  Node argument() {
    const int offset = peek().offset;
    if (accept("*")) return make(Kind::starred, offset, "", {expression()});
    if (sees("=", 1)) {
      const Node keyword = name();
      expect("=");
      return make(Kind::keyword, keyword.offset, keyword.text, {expression()});
    }
    const bool is_first = tokens_[at_ - 1].text == "(";
    Node value = expression();
    if (!sees("for")) return value;
    value = comprehension(std::move(value));
    if (!is_first || sees(",")) throw error(value, "a comprehension beside other arguments needs brackets of its own");
    return value;
  }

  void check_arguments(const Node& call) const {
    std::set<std::string_view> keywords;
    for (const Node& given : call.children) {
      if (given.kind == Kind::keyword && !keywords.insert(given.text).second)
        throw error(given, text("the argument '{}' is given twice", given.text));
      if (!keywords.empty() && given.kind != Kind::keyword && given.kind != Kind::starred)
        throw error(given, "an argument with no name cannot follow one with a name");
    }
  }

  Node index() {
    const int offset = peek().offset;
    Node begin = sees(":") ? Node{} : expression();
    if (!accept(":")) return begin;
    return make(Kind::slice, offset, "", {std::move(begin), sees("]") || sees(",") ? Node{} : expression()});
  }

  Node postfix() {
    Node node = atom();
    while (true) {
      const int offset = node.offset;
      if (accept(".")) {
        node = make(Kind::attribute, offset, name().text, {std::move(node)});
      } else if (accept("(")) {
        node = make(Kind::call, offset, "", {std::move(node)});
        list(node, ")", &Parser::argument);
        check_arguments(node);
      } else if (accept("[")) {
        node = make(Kind::subscript, offset, "", {std::move(node), items(&Parser::index)});
        expect("]");
      } else {
        return node;
      }
    }
  }

  [[nodiscard]] Level level_ahead() const {
    const auto* found = std::ranges::find_if(operators, [&](const auto& entry) { return sees(entry.first); });
    return found == operators.end() ? none : found->second;
  }

  Node operand(int lowest) {
    const Token& token = peek();
    if (sees("not") && lowest > negation) throw error("'not' needs brackets around it here");
    if (accept("not")) return make(Kind::unary, token.offset, token.text, {operation(negation)});
    if (accept("-") || accept("+") || accept("~"))
      return make(Kind::unary, token.offset, token.text, {operation(sign)});
    return postfix();
  }

  // Operators that bind at least as tightly as `lowest`.
  Node operation(int lowest) {
    const Nested nested(*this);
    Node left = operand(lowest);
    Node middle;  // of a chain such as a < b < c
    for (Level level = level_ahead(); level >= lowest; level = level_ahead()) {
      const int offset = peek().offset;
      std::string word = tokens_[at_++].text;
      if (word == "not") expect("in");
      if (word == "not" || (word == "is" && accept("not"))) word = word == "is" ? "is not" : "not in";
      Node right = operation(level == power ? sign : level + 1);
      Node next_middle = level == comparison && level_ahead() == comparison ? right : Node{};
      if (calls(next_middle))
        throw error(next_middle, "a call cannot stand in the middle of a chain of comparisons; give its result a name");
      if (size_of(next_middle) > max_nesting)  // it is copied, so chains within chains would double at each level
        throw error(next_middle, "this is too long for the middle of a chain of comparisons; give it a name");
      if (middle.present()) {
        right = make(Kind::binary, offset, std::exchange(word, "and"), {std::move(middle), std::move(right)});
      }
      left = make(Kind::binary, offset, word, {std::move(left), std::move(right)});
      middle = std::move(next_middle);
    }
    return left;
  }

  Node expression() {
    const Nested nested(*this);
    Node value = operation(either);
    const int offset = peek().offset;
    if (!accept("if")) return value;
    Node condition = operation(either);
    expect("else");
    return make(Kind::conditional, offset, "", {std::move(condition), std::move(value), expression()});
  }

  std::string module_name() {
    if (sees(".")) throw error("kernels have no relative imports; name the module from the kernel file's folder");
    std::string path = name().text;
    while (accept(".")) path += "." + name().text;
    return path;
  }

  Node imported_name() {
    const Node taken = name();
    return make(Kind::keyword, taken.offset, accept("as") ? name().text : taken.text, {Node(taken)});
  }

  Node import_from(int offset) {
    Node node{Kind::import_from, offset, module_name()};
    expect("import");
    if (accept("(")) {
      list(node, ")", &Parser::imported_name);
      return node;
    }
    for (bool more = true; more; more = accept(",")) add(node, imported_name());
    return node;
  }

  Node assignment_or_expression() {
    Node left = items(&Parser::expression);
    const Token& token = peek();
    const auto assignment = [&] {
      check_target(left);
      return make(Kind::assign, token.offset, "", {std::move(left), items(&Parser::expression)});
    };
    if (accept(":")) {
      check_target(left, false);
      Node statements{Kind::block, token.offset};
      Node annotation = expression();
      if (left.kind == Kind::name) add(statements, make(Kind::field, left.offset, left.text, {std::move(annotation)}));
      if (accept("=")) add(statements, assignment());
      return statements;
    }
    if (accept("=")) return assignment();
    if (token.kind != Token::Kind::symbol || token.text.size() < 2 || token.text.back() != '=') return left;
    check_target(left, false);
    ++at_;
    return make(Kind::update, token.offset, token.text.substr(0, token.text.size() - 1),
                {std::move(left), items(&Parser::expression)});
  }

  Node simple_statement() {
    const Token& token = peek();
    const int offset = token.offset;
    if (accept("pass")) return {Kind::block, offset};
    if (accept("return") || accept("break") || accept("continue")) {
      const bool has_value = token.text == "return" && peek().kind != Token::Kind::newline;
      return make(Kind::leave, offset, token.text, {has_value ? items(&Parser::expression) : Node{}});
    }
    if (accept("assert")) return make(Kind::assertion, offset, "", {expression(), accept(",") ? expression() : Node{}});
    if (accept("from")) return import_from(offset);
    if (!accept("import")) return assignment_or_expression();
    const std::string path = module_name();
    return make(Kind::import, offset, path, {accept("as") ? name() : Node{}});
  }

  Node line() {
    Node node = simple_statement();
    if (node.kind == Kind::name && node.text == "match")
      throw error(node, "'match' is Python that kernels do not have");
    return ended(std::move(node));
  }

  Node ended(Node node) {
    if (!accept(Token::Kind::newline)) throw expected("the end of the line");
    return node;
  }

  Node statements_until(Token::Kind last) {
    Node node{Kind::block, peek().offset};
    while (!accept(last)) add(node, statement());
    return node;
  }

  Node block() {
    expect(":");
    const int offset = peek().offset;
    if (!accept(Token::Kind::newline)) return make(Kind::block, offset, "", {line()});
    if (!accept(Token::Kind::indent)) throw error("expected an indented block");
    return statements_until(Token::Kind::dedent);
  }

  Node skipped_block() {
    while (!accept(Token::Kind::newline)) ++at_;
    for (int depth = accept(Token::Kind::indent) ? 1 : 0; depth > 0; ++at_) {
      depth += (peek().kind == Token::Kind::indent ? 1 : 0) - (peek().kind == Token::Kind::dedent ? 1 : 0);
    }
    return {Kind::block};
  }

  Node branch(int offset) {
    const Nested nested(*this);
    const bool is_for_python = sees("__name__") && sees("==", 1) && peek(2).kind == Token::Kind::string &&
                               peek(2).text == "__main__" && sees(":", 3);
    Node node = is_for_python ? make(Kind::branch, offset, "", {Node{Kind::name, offset, "False"}, skipped_block()})
                              : make(Kind::branch, offset, "", {expression(), block()});
    const int next = peek().offset;
    if (accept("elif")) {
      add(node, branch(next));
    } else {
      add(node, accept("else") ? block() : Node{Kind::block});
    }
    return node;
  }

  Node parameter() {
    const bool starred = accept("*");
    const Node word = name();
    if (starred && accept(":")) expression();  // an annotation
    if (starred) return make(Kind::rest, word.offset, word.text, {Node{}, Node{}});
    return make(Kind::parameter, word.offset, word.text,
                {accept(":") ? expression() : Node{}, accept("=") ? expression() : Node{}});
  }

  // `@bl.autotune(...)` is for Python alone.
  bool skipped_autotune() {
    if (!sees(".", 1) || !sees("autotune", 2)) return false;
    while (peek().kind != Token::Kind::newline && peek().kind != Token::Kind::end) ++at_;
    ++at_;
    return true;
  }

  void check_parameters(const Node& parameters) const {
    std::set<std::string_view> names;
    bool after_default = false;
    bool after_star = false;
    for (const Node& given : parameters.children) {
      if (!names.insert(given.text).second) throw error(given, text("two parameters are called '{}'", given.text));
      if (given.kind == Kind::rest && std::exchange(after_star, true))
        throw error(given, "only one parameter can have a star");
      if (after_default && !after_star && !given[1].present())
        throw error(given, "this parameter needs a default, because the one before it has one");
      after_default = given[1].present();
    }
  }

  Node function() {
    std::vector<Node> decorators;
    while (accept("@")) {
      if (!skipped_autotune()) decorators.push_back(ended(expression()));
    }
    expect("def");
    const Node word = name();
    Node parameters{Kind::tuple, word.offset};
    expect("(");
    list(parameters, ")", &Parser::parameter);
    check_parameters(parameters);
    if (accept("->")) expression();
    Node node = make(Kind::function, word.offset, word.text, {std::move(parameters), block()});
    for (Node& decorator : decorators) add(node, std::move(decorator));
    return node;
  }

  Node statement() {
    const Nested nested(*this);
    const int offset = peek().offset;
    if (sees("def") || sees("@")) return function();
    if (accept("if")) return branch(offset);
    if (accept("while")) return make(Kind::while_loop, offset, "", {expression(), block()});
    if (accept("class")) {
      const std::string word = name().text;
      return make(Kind::class_, offset, word, {block()});
    }
    if (accept("for")) {
      Node names = items(&Parser::target);
      expect("in");
      return make(Kind::for_loop, offset, "", {std::move(names), items(&Parser::expression), block()});
    }
    if (!accept("with")) return line();
    Node value = expression();
    return make(Kind::with, offset, "", {accept("as") ? target() : Node{}, std::move(value), block()});
  }

  std::shared_ptr<const SourceFile> file_;
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(const std::shared_ptr<const SourceFile>& file) { return Parser(file).file(); }

}  // namespace bitlathe::lang
