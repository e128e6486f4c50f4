# Builds for Apple silicon on Linux, with zig and what scripts/macos_root.py has put in the build folder's root/.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_VERSION 24)
set(CMAKE_SYSTEM_PROCESSOR arm64)

# CMake's trial builds read this file again, from folders of their own.
set(YOKE_ROOT ${CMAKE_BINARY_DIR}/root CACHE PATH "Where scripts/macos_root.py has put tools and libraries")
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES YOKE_ROOT)

set(CMAKE_C_COMPILER ${YOKE_ROOT}/bin/cc)
set(CMAKE_AR ${YOKE_ROOT}/bin/ar CACHE FILEPATH "")
set(CMAKE_RANLIB ${YOKE_ROOT}/bin/ranlib CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL false CACHE FILEPATH "Nothing of this build is installed")
set(CMAKE_C_FLAGS_INIT -Werror)

set(CMAKE_FIND_ROOT_PATH ${YOKE_ROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(ENV{PKG_CONFIG_LIBDIR} ${YOKE_ROOT}/lib/pkgconfig)
unset(ENV{PKG_CONFIG_PATH})
