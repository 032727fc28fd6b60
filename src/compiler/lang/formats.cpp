// Number formats as element types. A tensor of them is a view of bytes, whose rows hold the codes from the lowest bit
// up; kernels/tiles/formats.py reads and writes those.
#include <algorithm>

#include "base/types/dtype.hpp"
#include "bitlathe/weight.hpp"
#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

Object type_or_format(Format format) {
  return format.kind == Format::Kind::wide ? Object{ir::Type{format.wide_dtype()}} : boxed(std::move(format));
}

Object codebook_of(Elaborator& e, Arguments& arguments) {
  std::vector<float> values;
  for (const Object& value : e.items_of(arguments.next("values")))
    values.push_back(static_cast<float>(value.is<double>() ? *value.get<double>() : e.constant_integer(value)));
  return boxed(format_named(codebook(values)));
}

Object unpacked(Elaborator& e, Arguments& arguments) {
  const Object bytes = arguments.next("bytes");
  const Object format = arguments.next("format");
  const Tensor& tensor = e.expect<Tensor>(bytes, "a tensor of uint8");
  e.expect<Format>(format, "a format such as T.int4");
  if (tensor.format || e.builder.type(tensor.pointer).scalar() != ir::Type{DType::uint8})
    throw e.error("codes are packed in uint8, not in {}", e.describe(e.attribute(bytes, "dtype")));
  return e.unpacked(bytes, std::get<Shared<Format>>(format.held));
}

}  // namespace

Object Elaborator::unpacked(const Object& bytes, const Shared<Format>& format) {
  Tensor tensor = *bytes.get<Tensor>();
  tensor.bytes = std::get<Shared<Tensor>>(bytes.held);
  tensor.format = format;
  tensor.shape.back() = binary("//", binary("*", tensor.shape.back(), whole(8)), whole(format->bits));
  return boxed(std::move(tensor));
}

std::optional<Object> find_format(std::string_view name) {
  const auto found = std::ranges::find(all_formats(), name, &Format::name);
  return found == all_formats().end() ? std::nullopt : std::optional(type_or_format(*found));
}

std::optional<Object> format_attribute(const Elaborator& e, const Format& format, const std::string& name) {
  if (name == "bits") return whole(format.bits);
  if (name == "is_float") return Object{format.kind != Format::Kind::integer};
  if (name == "lowest" || name == "highest") return Object{double{name == "lowest" ? format.lowest : format.highest}};
  if (name == "exponent_bits") return whole(format.exponent_bits);
  if (name != "values") return std::nullopt;
  Objects values;
  for (const float value : format.values) values.push_back({double{value}});
  return e.tuple(std::move(values));
}

void add_formats(Scope& scope) {
  add_builtin(scope, "format", [](Elaborator& e, Arguments& arguments) {
    return type_or_format(format_named(e.expect<std::string>(arguments.next("name"), "a format's name")));
  });
  add_builtin(scope, "codebook", codebook_of);
  add_builtin(scope, "unpacked", unpacked);
}

}  // namespace bitlathe::lang
