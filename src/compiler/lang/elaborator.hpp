// The interpreter that turns a syntax tree into IR. Its methods are spread over the files named below.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/support/text.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/lang/lang.hpp"
#include "compiler/lang/object.hpp"

namespace bitlathe::lang {

// The arguments of one call.
class Arguments {
 public:
  Arguments(Elaborator& elaborator, std::string callee) : elaborator_(&elaborator), callee_(std::move(callee)) {}

  Objects positional;
  std::vector<std::pair<std::string, Object>> keywords;

  // Each takes the next positional argument, or else the keyword `name`.
  std::optional<Object> optional(std::string_view name);
  Object next(std::string_view name);
  Objects rest();
  void finish() const;  // throws if any was not taken

 private:
  Elaborator* elaborator_;
  std::string callee_;
  std::size_t taken_ = 0;
};

// A parameter, or a field of one, named as in "w.scales".
struct Declaration {
  [[nodiscard]] bool is_constant() const { return annotation == Object{Annotation{Annotation::Kind::constant}}; }

  std::string name;
  Object annotation;  // a scalar's type, or the Annotation of a tensor or a constant
};

class Elaborator {
 public:
  Elaborator(ir::Kernel& built, const Target& compiled_for) : target(&compiled_for), kernel(built) {}
  Elaborator(const Elaborator&) = delete;
  Elaborator& operator=(const Elaborator&) = delete;
  ~Elaborator() = default;

  const Target* target;
  Portion portion = Portion::whole;
  ir::Kernel& kernel;
  ir::Builder builder{kernel};
  // T.indices keeps one element along the other axes. For such a tile and what is computed from it alone, this has the
  // shape that NumPy's would have.
  std::map<ir::Value, Shape> dense_shapes;
  // By how much an index moves from one block or turn to the next, where its arithmetic shows that.
  std::map<ir::Value, std::int64_t> strides;
  [[nodiscard]] std::int64_t stride_of(const Object& number) const;  // or else 0

  template <typename... Values>
  [[nodiscard]] Error error(fmt::format_string<Values...> pattern, Values&&... values) const {
    return compile_error(builder.where, text(pattern, std::forward<Values>(values)...));
  }

  // objects.cpp
  [[nodiscard]] std::string describe(const Object& object) const;
  [[nodiscard]] Object tuple(Objects items) const;
  [[nodiscard]] Object integers(const Shape& numbers) const;
  [[nodiscard]] std::int64_t constant_integer(const Object& object) const;
  Objects items_of(const Object& iterable);
  Object attribute(const Object& object, const std::string& name);
  Object subscript(const Object& object, const Object& index);
  // Of an instance whose class has such a method as `__len__`.
  std::optional<Object> call_special(const Object& object, const std::string& name, Objects positional = {});
  Scope& new_scope(Scope::Kind kind, std::string name, Scope* parent = nullptr);
  template <typename T>
  const T& expect(const Object& object, std::string_view what) const {
    if (const T* found = object.get<T>()) return *found;
    throw error("expected {}, not {}", what, describe(object));
  }

  // numbers.cpp
  Object binary(std::string_view word, const Object& a, const Object& b);
  Object unary(std::string_view word, const Object& a);
  Object truth(const Object& object);  // a bool, or a run-time one
  [[nodiscard]] ir::Type type_of(const Object& number) const;
  [[nodiscard]] ir::Type common_type(const Object& a, const Object& b) const;
  ir::Value convert(const Object& number, ir::Type type);  // as a cast does
  [[nodiscard]] bool is_lossless(const Object& number, ir::Type type) const;
  ir::Value coerce(const Object& number, ir::Type type);  // only if nothing can be lost
  ir::Value value_of(const Object& number) { return convert(number, type_of(number)); }

  // tensors.cpp
  Tensor row_major(const Object& shape);  // with no pointer yet
  Object allocate(ir::Space space, const Object& shape, ir::Type element, std::optional<bool> swizzled = {});
  Object locate(const Shared<Tensor>& tensor, const Object& index);  // a place, or with fewer indices a tensor
  Object window(const Tensor& tensor, const Node& index);            // for an index with slices
  ir::Value address(const Place& place, std::optional<ir::Type> as = {});
  Objects apply(const Layout& layout, const Objects& index);

  // tiles.cpp
  [[nodiscard]] bool is_fragment(const Object& object) const;
  std::optional<Spread> spread_from(const Object& axes);  // each is a tuple of digits (count, place); or None
  void need_whole_block() const;
  void for_one_element(ir::Region& region, const std::function<void()>& fill);
  ir::Op parallel(const Shape& shape, const std::function<void(const Objects&)>& fill);  // not yet emitted
  // The tile of what `function` gives for each element of the operands. If all are numbers, that is just a call.
  Object map(Objects operands, const std::function<Object(const Objects&)>& function);

  // formats.cpp
  Object unpacked(const Object& bytes, const Shared<Format>& format);

  // expressions.cpp
  Object evaluate(const Node& node);
  Object evaluate_place(const Node& node);
  [[nodiscard]] const Object* find(std::string_view name) const;

  // calls.cpp
  Object call(const Node& node);
  Object call(const Object& callee, Arguments& arguments);
  Object call(const Object& callee, Objects positional);
  Object call_library(const std::string& module, const std::string& name, Objects positional);  // in kernels/tiles/
  Objects bind(const Function& function, Arguments& arguments);
  Object run(const Function& function, const Objects& values);

  // instructions.cpp
  Object call_instruction(const Function& function, const Objects& values);
  Object translate_ptx(ir::Type result);  // of the form that was added last
  void add_native_form(ir::NativeForm form, const std::string& pattern, const std::optional<Object>& updates);

  // statements.cpp
  enum class Flow : std::uint8_t { next, returned, broke, continued };
  Flow execute(const Node& node);
  void assign(const Node& target_node, const Object& value);
  void run_file(const std::shared_ptr<const SourceFile>& file, Scope& scope);
  Object import(const std::string& path);

  // imports.cpp
  void run_program(const Program& program, Scope& scope);
  Object usable(const std::string& name, const Object& object);  // what a name that holds `object` evaluates to

  // control_flow.cpp
  Object choose(const Object& condition, const std::function<Object()>& if_true,
                const std::function<Object()>& if_false);

  // kernels.cpp
  std::vector<std::string> find_kernels(const Program& program, Scope& scope);
  // One, or one for each field of a struct.
  std::vector<Declaration> declarations_of(const Function& function, std::size_t position);
  const Function& find_kernel(const Program& program, std::string_view name);
  void compile(const Function& function, const Constants& constants);
  [[nodiscard]] bool in_grid() const { return stage_ == Stage::in_grid; }
  void reenter_grid() { stage_ = Stage::in_grid; }  // for a pass that calls the library

 private:
  enum class Stage : std::uint8_t { before_grid, in_grid, after_grid };
  using Names = std::map<std::string, Object, std::less<>>;

  // Points errors and new operations at a node for a while, and keeps the interpreter within its limits.
  class Visit {
   public:
    Visit(Elaborator& elaborator, const Node& node);
    ~Visit();
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;

   private:
    Elaborator* elaborator_;
    int outer_offset_;
  };

  Object number(const Node& node);
  Object logical(const Node& node);
  void comprehend(const Node& node, std::size_t clause, Objects& items);
  Object define(const Node& node);
  void bind_import(const Node& node);
  Object import_own(const std::string& path);
  [[nodiscard]] std::string cycle_to(const std::string& name) const;
  void update(const Node& node);
  void set_attribute(const Object& object, const std::string& name, const Object& value);
  void name_after(const std::string& name, Object& value);
  Flow execute_body(std::vector<const Node*> rest);  // of a function or the grid; the next statement is the last
  Flow branch(const Node& node);
  Flow for_loop(const Node& node);
  void counted_loop(const Node& node, const Range& range);
  void parallel_loop(const Node& node, const Domain& domain);
  void while_loop(const Node& node);
  void execute_at_run_time(const Node& block);
  Names carry(const Node& loop, const Node& target_node);
  void load_carried(const Names& cells);
  void store_carried(const Names& cells);
  void grid(const Node& node);
  void assertion(const Node& node);
  Object argument_for(const Function& function, std::size_t position, Constants& unused);
  Object launch_argument(const Declaration& declared, Constants& unused);

  std::deque<Scope> scopes_;
  std::deque<Node> trees_;
  Names modules_;
  std::map<std::string, Program> own_modules_;  // each starts with its heading
  std::vector<std::string> importing_;          // the modules being run, and the names being followed
  Scope* scope_ = nullptr;
  Scope* builtins_ = nullptr;
  Object returned_;
  Stage stage_ = Stage::before_grid;
  std::shared_ptr<const SourceFile> file_;           // whose text is being run
  bool speaks_for_caller_ = false;                   // in the upper level's library, errors point at the user's line
  bool in_element_ = false;                          // of T.parallel
  std::map<std::string, std::int64_t> specialized_;  // the number of each instruction, by its operands
  ir::Instruction* instruction_ = nullptr;           // whose body is being run
  int depth_ = 0;
  std::int64_t steps_ = 0;
};

// What a kernel finds under its names.
void add_python_builtins(Scope& scope);
void add_math(Scope& scope);
void add_language(Elaborator& elaborator, Scope& scope);
void add_tiles(Scope& scope);
void add_tile_primitives(Scope& scope);
void add_formats(Scope& scope);
void add_atomics(Scope& scope);
std::string advice_for(std::string_view missing_name);  // empty, or what to write in its place
std::optional<Object> find_format(std::string_view name);
std::optional<Object> format_attribute(const Elaborator& e, const Format& format, const std::string& name);
Object print(Elaborator& e, Arguments& arguments);
void add_builtin(Scope& scope, const std::string& name, std::function<Object(Elaborator&, Arguments&)> run,
                 bool takes_place = false);
Object layout_attribute(Elaborator& elaborator, const Shared<Layout>& layout, const std::string& name);
Object make_range(Elaborator& e, Arguments& arguments);
Object make_layout(Elaborator& elaborator, Arguments& arguments);

}  // namespace bitlathe::lang
