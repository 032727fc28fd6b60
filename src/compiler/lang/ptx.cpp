// Runs a form's PTX as if it were the instruction's body. kernels/instructions/opcodes.py says what each opcode does.
#include <algorithm>
#include <charconv>

#include "base/types/dtype.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

constexpr std::size_t longest_ptx = 1 << 16;
constexpr ir::Bits most_numbered = 256;  // registers, in a declaration such as t<4>

using Words = std::vector<std::string>;

std::optional<ir::Type> ptx_type(std::string_view word) {
  static const std::map<std::string_view, ir::Type> types{
      {"pred", {DType::boolean}}, {"b8", {DType::uint8}},         {"b16", {DType::uint16}},
      {"b32", {DType::uint32}},   {"b64", {DType::uint64}},       {"u8", {DType::uint8}},
      {"u16", {DType::uint16}},   {"u32", {DType::uint32}},       {"u64", {DType::uint64}},
      {"s8", {DType::int8}},      {"s16", {DType::int16}},        {"s32", {DType::int32}},
      {"s64", {DType::int64}},    {"f16", {DType::float16}},      {"bf16", {DType::bfloat16}},
      {"f32", {DType::float32}},  {"f16x2", {DType::float16, 2}}, {"bf16x2", {DType::bfloat16, 2}},
      {"f64", {DType::float64}}};
  const auto found = types.find(word);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

// Names, numbers and dotted opcodes are words, as is each other sign.
Words words_of_ptx(std::string_view source) {
  const auto is_in_word = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_.%$-").find(c) != std::string_view::npos;
  };
  Words words;
  while (!source.empty()) {
    std::size_t length = std::max<std::size_t>(std::ranges::find_if_not(source, is_in_word) - source.begin(), 1);
    if (source.starts_with("//")) {
      length = source.find('\n');
    } else if (source.starts_with("/*")) {
      length = std::min(source.find("*/", 2), source.size()) + 2;
    } else if (std::isspace(static_cast<unsigned char>(source[0])) == 0) {
      words.emplace_back(source.substr(0, length));
    }
    source.remove_prefix(std::min(length, source.size()));
  }
  return words;
}

// As C writes a whole number; or a float32's bits after 0f.
std::optional<ir::Bits> immediate(std::string_view word) {
  const bool is_negative = word.starts_with('-');
  word = word.substr(is_negative ? 1 : 0, word.size() - (is_negative ? 1 : 0) - (word.ends_with('U') ? 1 : 0));
  const char mark = word.size() > 1 && word[0] == '0' ? static_cast<char>(std::tolower(word[1])) : '\0';
  const int base = mark == 'x' || mark == 'f' ? 16 : mark == 'b' ? 2 : mark != '\0' ? 8 : 10;
  if (base == 16 || base == 2) word.remove_prefix(2);
  ir::Bits bits = 0;
  const auto [end, failure] = std::from_chars(word.begin(), word.end(), bits, base);
  if (failure != std::errc() || end != word.end() || (mark == 'f' && (is_negative || word.size() != 8)))
    return std::nullopt;
  return is_negative ? -bits : bits;
}

class Translation {
 public:
  Translation(Elaborator& e, const ir::NativeForm& form, ir::Type result)
      : e_(&e), opcodes_(e.import("bitlathe.kernels.instructions.opcodes")), result_(result) {
    std::string source;
    for (const auto& [words, operand] : form.pieces) {
      source += words;
      if (!operand) continue;
      const ir::Value value = operand == form.updates ? ir::NativeForm::result : *operand;
      source += text("%{}", value.id + 1);
      if (value != ir::NativeForm::result) set(declare(text("%{}", value.id + 1), e.builder.type(value)), {value});
    }
    Register& output = declare("%0", result);
    if (form.updates) set(output, {*form.updates});
    if (source.size() > longest_ptx) throw e.error("PTX is translated up to {} characters", longest_ptx);
    words_ = words_of_ptx(source);
  }

  Object run() {
    while (next_ < words_.size()) statement();
    return library("read", {source_named("%0"), {result_}});
  }

 private:
  struct Register {
    ir::Type type;
    Object value = {};
  };

  Object library(const std::string& name, Objects arguments) {
    return e_->call(e_->attribute(opcodes_, name), std::move(arguments));
  }

  const std::string& take() {
    if (next_ == words_.size()) throw e_->error("this PTX ends in the middle of a statement");
    return words_[next_++];
  }

  bool accept(std::string_view word) {
    const bool is_next = next_ < words_.size() && words_[next_] == word;
    next_ += is_next ? 1 : 0;
    return is_next;
  }

  void expect(std::string_view word) {
    if (!accept(word))
      throw e_->error("this PTX has '{}' where '{}' should be", next_ < words_.size() ? take() : "nothing", word);
  }

  Register& declare(const std::string& name, ir::Type type) {
    if (type.is_pointer() || (type.lanes > 1 && type.size() > 4))
      throw e_->error("PTX is translated only for operands of one register, not for {}", type.to_string());
    const bool is_operand = name.size() > 1 && name[0] == '%' && std::isdigit(name[1]) != 0;
    const DType held = type.dtype == DType::boolean && !is_operand ? DType::boolean
                       : type.size() == 8                          ? DType::uint64
                       : type.size() == 2                          ? DType::uint16
                                                                   : DType::uint32;
    return scopes_.back()[name] = {{held}};
  }

  Register& named(const std::string& name) {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
    }
    throw e_->error("'{}' in this PTX is no register of its own, and no whole or 0f number", name);
  }

  Object source_named(const std::string& word) {
    if (const std::optional<ir::Bits> bits = immediate(word)) return {e_->builder.constant(DType::uint64, *bits)};
    if (named(word).value.is_none()) throw e_->error("this PTX never sets {}", word == "%0" ? "{result}" : word);
    return named(word).value;
  }

  // What a skipped statement leaves unset is 0.
  void set(Register& target, const Object& value, std::optional<ir::Value> condition = {}) {
    const ir::Value bits = e_->value_of(library("written", {value, {target.type}}));
    const ir::Value old =
        target.value.is_none() ? e_->builder.constant(target.type.dtype, 0) : e_->value_of(target.value);
    target.value = {condition ? e_->builder.select(*condition, bits, old) : bits};
  }

  void declarations(const std::string& word) {
    const std::optional<ir::Type> type = ptx_type(std::string_view(word).substr(1));
    if (!type) throw e_->error("registers of type '{}' cannot be translated", word);
    for (bool has_more = true; has_more; has_more = accept(",")) {
      const std::string& name = take();
      if (!accept("<")) {
        declare(name, *type);
        continue;
      }
      const ir::Bits count = immediate(take()).value_or(0);
      if (count > most_numbered)
        throw e_->error("a declaration in PTX is translated for up to {} registers", most_numbered);
      for (ir::Bits i = 0; i < count; ++i) declare(text("{}{}", name, i), *type);
      expect(">");
    }
    expect(";");
  }

  // One word, or a list in braces.
  Words operand() {
    if (!accept("{")) return {take()};
    Words parts{take()};
    while (accept(",")) parts.push_back(take());
    expect("}");
    return parts;
  }

  void statement() {
    if (accept("{")) return void(scopes_.emplace_back());
    if (scopes_.size() > 1 && accept("}")) return scopes_.pop_back();
    if (accept(".reg")) return declarations(take());
    if (words_[next_].starts_with(".reg.")) return declarations(take().substr(4));
    std::optional<ir::Value> condition;
    if (accept("@")) {
      const bool is_negated = accept("!");
      condition = e_->value_of(e_->binary(is_negated ? "==" : "!=", source_named(take()), whole(0)));
    }
    instruction(take(), condition);
  }

  void check_width(const std::string& opcode, const std::string& name, int size) {
    if (const int actual = named(name).type.size(); actual != size)
      throw e_->error("'{}' takes a register of {} bits where this has one of {}", opcode, 8 * size, 8 * actual);
  }

  // A shift counts in 32 bits, a choice has a predicate, and `cvt` may take a part of a register.
  void check_source(const std::string& opcode, const std::string& word, std::size_t position, ir::Type type) {
    if (immediate(word)) {
      if (is_float(type.dtype) && !word.starts_with("0f") && !word.starts_with("0F"))
        throw e_->error("'{}' takes a float, not {}; write its bits, as in 0f3F800000", opcode, word);
    } else if (!opcode.starts_with("cvt") && !(opcode.starts_with("selp") && position == 2)) {
      const bool is_count = opcode.starts_with("sh") && position > 0;
      const bool is_wide = opcode.starts_with("mad.wide") && position == 2;
      check_width(opcode, word, is_count ? 4 : (is_wide ? 2 : 1) * type.size());
    }
  }

  void instruction(const std::string& name, std::optional<ir::Value> condition) {
    const auto refusal = [&] {
      return e_->error("'{}' cannot be translated for {}; give the instruction a portable body", name,
                       e_->target->simulated ? "the simulator" : e_->target->name);
    };
    Objects types;
    Objects words;
    for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      const std::string word = name.substr(dot + 1, name.find('.', dot + 1) - dot - 1);
      const std::optional<ir::Type> type = ptx_type(word);
      type ? types.push_back({*type}) : words.push_back({word});
    }
    const std::string function = "op_" + name.substr(0, name.find('.'));
    const auto& known = (*opcodes_.get<Scope*>())->names;
    if (!known.contains(function) || types.empty()) throw refusal();
    const auto bits_of_each = [&](const Words& parts) {
      if (function != "op_mov" || (parts.size() != 2 && parts.size() != 4) ||
          types[0].get<ir::Type>()->size() < std::ssize(parts))
        throw refusal();
      return whole(8 * types[0].get<ir::Type>()->size() / std::ssize(parts));
    };
    const Words targets = operand();
    Objects arguments{e_->tuple(types), e_->tuple(words)};
    while (accept(",")) {
      const Words parts = operand();
      Objects values;
      if (parts.size() > 1) values.push_back(bits_of_each(parts));
      for (const std::string& part : parts) values.push_back(source_named(part));
      if (parts.size() == 1)
        check_source(name, parts[0], arguments.size() - 2,
                     *(function == "op_cvt" ? types.back() : types[0]).get<ir::Type>());
      arguments.push_back(parts.size() > 1 ? library("joined", values) : values[0]);
    }
    expect(";");
    const std::size_t wanted = known.at(function).get<Function>()->parameters().size();
    if (function != "op_cvt" && arguments.size() != wanted)
      throw e_->error("'{}' takes {} operands, not {}", name, wanted - 1, arguments.size() - 1);
    const Object value = library(function, arguments);
    if (value.is_none() || (condition && function == "op_shfl")) throw refusal();
    for (std::int64_t i = 0; i < std::ssize(targets); ++i) {
      if (targets[i] == "_") continue;
      const Object piece = targets.size() > 1 ? library("part_of", {value, bits_of_each(targets), whole(i)}) : value;
      if (function != "op_cvt") check_width(name, targets[i], e_->type_of(piece).size());
      set(named(targets[i]), piece, condition);
    }
  }

  Elaborator* e_;
  Object opcodes_;
  ir::Type result_;
  std::vector<std::map<std::string, Register>> scopes_{{}};
  Words words_;
  std::size_t next_ = 0;
};

}  // namespace

// Where the form itself will run it may have any opcodes, and so any effects.
Object Elaborator::translate_ptx(ir::Type result) {
  const ir::NativeForm form = instruction_->forms.back();
  if (target->simulated || !target->has_all(form.needs)) return Translation(*this, form, result).run();
  instruction_->is_opaque = true;
  return call({result}, {whole(0)});
}

}  // namespace bitlathe::lang
