// Imports of the user's own modules; see imports.hpp.
#include <algorithm>

#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

constexpr std::string_view heading = "<module ";

bool is_library(std::string_view module) { return module.substr(0, module.find('.')) == "bitlathe"; }

}  // namespace

void Elaborator::run_program(const Program& program, Scope& scope) {
  Program main;
  Program* part = &main;
  for (const auto& file : program) {
    const std::string& name = file->name;
    if (name.starts_with(heading) && name.ends_with('>'))
      part = &own_modules_[name.substr(heading.size(), name.size() - heading.size() - 1)];
    if (name == "<main>") part = &main;
    part->push_back(file);
  }
  for (const auto& file : main) run_file(file, scope);
}

void Elaborator::bind_import(const Node& node) {
  const auto meaning = [&](const Import& wanted) {
    return is_library(wanted.module) ? usable(wanted.module, {wanted}) : Object{wanted};
  };
  if (node.kind == Node::Kind::import_from) {
    for (const Node& item : node.children) scope_->names[item.text] = meaning({node.text, item[0].text});
    return;
  }
  const std::string top = node.text.substr(0, node.text.find('.'));
  const Object module = meaning({node.text});
  scope_->names[node[0].present() ? node[0].text : top] = node[0].present() ? module : meaning({top});
}

Object Elaborator::import_own(const std::string& path) {
  if (const auto found = modules_.find(path); found != modules_.end()) {
    if (std::ranges::count(importing_, path) > 0)
      found->second.scope()->name = text("{}, unfinished in the cycle of imports {},", path, cycle_to(path));
    return found->second;
  }
  const auto files = own_modules_.find(path);
  if (files == own_modules_.end()) {
    throw error("kernels cannot use the module '{}': it is neither bitlathe, math, nor a file beside the kernel's",
                path);
  }
  if (const std::string& failure = files->second[0]->text; failure != "\n")
    throw error("'{}' cannot be used in a kernel:\n{}", path, failure.substr(0, failure.size() - 1));
  Scope& module = new_scope(Scope::Kind::module, path);
  modules_[path] = {&module};
  const std::string prefix = path + ".";
  for (auto part = own_modules_.lower_bound(prefix); part != own_modules_.end() && part->first.starts_with(prefix);
       ++part) {
    module.names[part->first.substr(prefix.size())] = {Import{part->first}};
  }
  importing_.push_back(path);
  for (const auto& file : files->second) run_file(file, module);
  importing_.pop_back();
  module.name = path;
  return {&module};
}

std::string Elaborator::cycle_to(const std::string& name) const {
  return text("{} -> {}", join({std::ranges::find(importing_, name), importing_.end()}, " -> "), name);
}

Object Elaborator::usable(const std::string& name, const Object& object) {
  if (const auto* unavailable = object.get<Unavailable>()) throw error("'{}' {}", name, unavailable->reason);
  if (!object.is<Import>()) return object;
  const Import wanted = *object.get<Import>();  // a copy, as running the module may bind the name anew
  if (importing_.size() > max_nesting) throw error("imports are nested more than {} deep", max_nesting);
  const bool is_built_in = is_library(wanted.module) || wanted.module == "math";
  Object module = is_built_in ? import(wanted.module) : import_own(wanted.module);
  if (wanted.name.empty()) return module;
  const std::string path = text("{}.{}", wanted.module, wanted.name);
  if (std::ranges::count(importing_, path) > 0) {
    if (own_modules_.contains(path)) return import_own(path);  // a package imports its own part
    throw error("'{}' is defined nowhere in the cycle of imports {}", name, cycle_to(path));
  }
  importing_.push_back(path);
  Object result = attribute(module, wanted.name);
  importing_.pop_back();
  return result;
}

}  // namespace bitlathe::lang
