// All that Abele has of Poplar: the version, which programs ask for to tell whether their ops need a rebuild.
#pragma once

#include <string>

namespace poplar {
inline std::string packageHash() { return "abele"; }
inline std::string versionString() { return "3.4.0 (abele)"; }
}  // namespace poplar
