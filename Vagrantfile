# vagrant up && vagrant ssh, then: sudo python -m testbed run scenarios/dos.yaml
Vagrant.configure("2") do |config|
  config.vm.box = "bento/ubuntu-24.04" # published for amd64 and arm64
  config.vm.hostname = "testbed"

  config.vm.provider "virtualbox" do |machine|
    machine.cpus = 2
    machine.memory = 4096
  end
  config.vm.provider "libvirt" do |machine, override|
    override.vm.box = "cloud-image/ubuntu-24.04"
    override.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: [".venv/", "runs/"]
    machine.cpus = 2
    machine.memory = 4096
  end

  config.vm.provision "shell", inline: "bash /vagrant/scripts/provision vagrant"
end
