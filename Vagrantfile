# vagrant up && vagrant ssh, then: sudo python -m testbed run scenarios/dos.yaml
# TESTBED_BOX replaces the box with another of Debian or Ubuntu: a URL, a file, or the name of a box that you have.
own_box = ENV.fetch("TESTBED_BOX", "")

Vagrant.configure("2") do |config|
  if own_box.empty?
    # Canonical hosts this box itself. It is for VirtualBox on x86-64, and 22.04 is the last release that has one.
    config.vm.box = "testbed-ubuntu-22.04"
    config.vm.box_url = "https://cloud-images.ubuntu.com/jammy/current/jammy-server-cloudimg-amd64-vagrant.box"
  else
    config.vm.box = own_box
  end
  config.vm.hostname = "testbed"

  config.vm.provider "virtualbox" do |machine|
    machine.cpus = 2
    machine.memory = 4096
  end
  config.vm.provider "libvirt" do |machine, override|
    if own_box.empty?
      # Canonical has no box for libvirt. This one lasts only as long as HashiCorp's registry does.
      override.vm.box = "cloud-image/ubuntu-24.04"
      override.vm.box_url = nil
    end
    override.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: [".venv/", "runs/"]
    machine.cpus = 2
    machine.memory = 4096
  end
  # The image comes provisioned and has no SSH server. Enter it with: docker exec -it ids-testbed bash
  config.vm.provider "docker" do |container, override|
    override.vm.box = nil
    override.vm.box_url = nil
    container.name = "ids-testbed"
    container.build_dir = "."
    container.create_args = ["--privileged", "--init", "--network", "none", "--workdir", "/vagrant"]
    container.cmd = ["sleep", "infinity"]
  end

  config.vm.provision "shell", inline: "bash /vagrant/scripts/provision vagrant"
end
