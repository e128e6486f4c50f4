# Builds for 64-bit Arm Linux with Debian's cross compiler, against the libraries in the build folder's root/.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)

# CMake's trial builds read this file again, from folders of their own.
set(YOKE_ROOT ${CMAKE_BINARY_DIR}/root CACHE PATH "Where scripts/arm_libraries.sh has unpacked the libraries")
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES YOKE_ROOT)

set(CMAKE_SYSROOT ${YOKE_ROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${YOKE_ROOT})
set(ENV{PKG_CONFIG_LIBDIR} ${YOKE_ROOT}/usr/lib/aarch64-linux-gnu/pkgconfig)
unset(ENV{PKG_CONFIG_PATH})
