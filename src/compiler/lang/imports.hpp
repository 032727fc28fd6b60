// The user's own modules travel inside the program, so compiling reads no file and a request's key covers them all.
//
// A source named "<module NAME>" is a heading: the sources after it make up that module, which runs when one of its
// names is first used. A heading's text, if it has any, says why the module cannot be used. The heading "<main>" leads
// back to the program itself.
#pragma once

#include <filesystem>

#include "compiler/lang/lang.hpp"

namespace bitlathe::lang {

// The file, after all that it may import from its folder.
Program read_program(const std::filesystem::path& file);

}  // namespace bitlathe::lang
