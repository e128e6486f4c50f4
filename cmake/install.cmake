# What `make install` and `make package` hold. Nothing in it names the prefix, so the tree can be moved.
include(CMakePackageConfigHelpers)

# The program writes its man pages and completions, where it can run as it is.
if(NOT CMAKE_CROSSCOMPILING AND NOT YOKE_SANITIZE)
  add_custom_command(TARGET yoke_program POST_BUILD VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:yoke_program> -DFOLDER=${PROJECT_BINARY_DIR}/share
                             -P ${CMAKE_CURRENT_LIST_DIR}/shell_files.cmake)
  set(share ${PROJECT_BINARY_DIR}/share/)
endif()

# A wheel cannot hold links, so its library has only the name without a version.
if(SKBUILD)
  set_property(TARGET yoke PROPERTY VERSION)
  set_property(TARGET yoke PROPERTY SOVERSION)
  install(TARGETS yoke_program yoke RUNTIME DESTINATION yoke/bin LIBRARY DESTINATION yoke/lib)
  install(FILES python/_yoke_command.py DESTINATION .)
  install(DIRECTORY ${share} DESTINATION ${SKBUILD_DATA_DIR}/share)
  return()
endif()

install(TARGETS yoke_program)
install(DIRECTORY ${share} TYPE DATA)
install(TARGETS yoke EXPORT yoke INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/yoke TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/yoke)
install(EXPORT yoke NAMESPACE yoke:: FILE yokeConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(yokeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/yokeConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH path_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/yoke.pc.in yoke.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/yoke.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
string(TOLOWER "${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_SYSTEM_NAME)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS AND EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_MAINTAINER "The yoke authors")
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "It splits a model across Macs and Linux machines, and serves it over HTTP.")
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
  # yoke runs or loads these when they are there.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openssh-client, avahi-daemon, libavahi-client3, ibverbs-providers, openmpi-bin")
  file(WRITE ${PROJECT_BINARY_DIR}/debian/triggers "activate-noawait ldconfig\n")
  set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_BINARY_DIR}/debian/triggers)
endif()
include(CPack)
