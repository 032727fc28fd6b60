#include <algorithm>
#include <climits>
#include <set>

#include "base/support/files.hpp"
#include "base/support/text.hpp"
#include "compiler/lang/imports.hpp"
#include "compiler/lang/syntax.hpp"

namespace bitlathe::lang {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_file = 4 << 20;

class Reader {
 public:
  explicit Reader(fs::path folder) : folder_(std::move(folder)) {}

  Program read(const fs::path& file) {
    const auto main = make_source(file, read_file(file, largest_file));
    note_imports(parse(main));
    while (!wanted_.empty()) add_module(wanted_.extract(wanted_.begin()).value());
    program_.push_back(make_source("<main>", ""));
    program_.push_back(main);
    return std::move(program_);
  }

 private:
  // With the packages that hold it.
  void want(const std::string& module) {
    for (std::size_t end = module.size(); end != std::string::npos; end = module.rfind('.', end - 1)) {
      if (end < PATH_MAX && seen_.insert(module.substr(0, end)).second) wanted_.insert(module.substr(0, end));
    }
  }

  void note_imports(const Node& node) {
    if (node.kind == Node::Kind::import) want(node.text);
    for (const Node& child : node.children) {
      if (node.kind == Node::Kind::import_from) want(text("{}.{}", node.text, child[0].text));
      note_imports(child);
    }
  }

  // As in Python, a package comes before a file, and that before a plain folder.
  void add_module(const std::string& module) {
    std::string stem = module;
    std::ranges::replace(stem, '.', '/');
    std::error_code missing;
    fs::path file = folder_ / stem / "__init__.py";
    if (!is_regular_file(file, missing)) file = folder_ / (stem + ".py");
    const bool has_file = is_regular_file(file, missing);
    if (!has_file && !is_directory(folder_ / stem, missing)) return;
    std::shared_ptr<const SourceFile> source;
    std::string failure;
    try {
      if (has_file) source = make_source(file, read_file(file, largest_file));
      if (has_file) note_imports(parse(source));
    } catch (const Error& error) {  // which matters only if the kernel uses this module
      failure = error.what();
    }
    program_.push_back(make_source(text("<module {}>", module), failure));
    if (source) program_.push_back(source);
  }

  fs::path folder_;
  std::set<std::string> seen_;
  std::set<std::string> wanted_;
  Program program_;
};

}  // namespace

// Python follows a link to a script before it looks beside it.
Program read_program(const fs::path& file) {
  std::error_code missing;
  return Reader((is_symlink(file, missing) ? canonical(file, missing) : file).parent_path()).read(file);
}

}  // namespace bitlathe::lang
