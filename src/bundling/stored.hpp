// How kernels' sources and models lie among a bundle's files:
//
//   kernel/NAME             the program: for each of its files the name, a zero byte, the text and a zero byte
//   model/NAME/WORD LABEL   a part of the model, as in graph/saved_model.cpp
#pragma once

#include "compiler/lang/lang.hpp"
#include "graph/model.hpp"
#include "runtime/bundle/file.hpp"

namespace bitlathe::bundle {

// `kind` is "kernel" or "model".
std::vector<std::string> names_in(const Contents& contents, std::string_view kind);

void store(Draft& draft, const std::string& name, const lang::Program& program);
void store(Draft& draft, const std::string& name, const ModelParts& parts);

lang::Program stored_program(const File& file, const std::string& name);
ModelParts stored_model(const File& file, const std::string& name);

}  // namespace bitlathe::bundle
