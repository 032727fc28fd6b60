// The syntax tree of a text, for the tests that compare it with Python's own.
#include "compiler/lang/syntax.hpp"

#include "functions.hpp"

namespace bitlathe::python {
namespace {

Reference tuple_from(const lang::Node& node) {
  const Reference children = steal(PyList_New(0));
  for (const lang::Node& child : node.children) {
    if (PyList_Append(children.get(), tuple_from(child).get()) != 0) throw PythonError();
  }
  return steal(
      Py_BuildValue("iy#O", static_cast<int>(node.kind), node.text.data(), std::ssize(node.text), children.get()));
}

}  // namespace

Reference syntax(Arguments in) { return tuple_from(lang::parse(make_source("<text>", string_of("the text", in[0])))); }

}  // namespace bitlathe::python
